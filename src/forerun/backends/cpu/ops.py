"""`Ops` for the CPU."""

from forerun.backends.cpu.experts import ExpertRecorder
from forerun.backends.cpu.latent.ops import LatentRecorder
from forerun.backends.cpu.mixers import MixerRecorder


class CpuOps(MixerRecorder, ExpertRecorder, LatentRecorder):
    """Records one step."""
