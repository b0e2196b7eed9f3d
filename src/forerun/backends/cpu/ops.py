"""`Ops` for the CPU."""

from forerun.backends.cpu.experts import ExpertRecorder
from forerun.backends.cpu.latent.ops import LatentRecorder


class CpuOps(ExpertRecorder, LatentRecorder):
    """Records one step."""
