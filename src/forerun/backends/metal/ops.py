"""`Ops` on MLX."""

from forerun.backends.metal.experts import ExpertOps
from forerun.backends.metal.latent.ops import MetalLatentOps


class MetalOps(ExpertOps, MetalLatentOps):
    """For one call of a step."""
