"""`Ops` for the GPU."""

from forerun.backends.gpu.experts import ExpertRecorder
from forerun.backends.gpu.latent.ops import LatentRecorder


class GpuOps(ExpertRecorder, LatentRecorder):
    """Records one step."""
