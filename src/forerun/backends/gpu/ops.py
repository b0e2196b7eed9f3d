"""`Ops` for the GPU."""

from forerun.backends.gpu.experts import ExpertRecorder
from forerun.backends.gpu.latent.ops import LatentRecorder
from forerun.backends.gpu.loop import LoopRecorder
from forerun.backends.gpu.mixers import MixerRecorder


class GpuOps(MixerRecorder, ExpertRecorder, LatentRecorder, LoopRecorder):
    """Records one step."""
