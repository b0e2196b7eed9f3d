"""Training's Triton kernels. Each name here stands in, on a GPU, for the plain function of that name.

They are written out, and not left to `torch.compile`, so that a run starts in seconds for every family.
"""

from forerun.train.kernels.attention import attend_spans
from forerun.train.kernels.convolution import convolve_block
from forerun.train.kernels.decoding import attend_newest, draw
from forerun.train.kernels.deltanet import convolve_cells, delta_packed, delta_step
from forerun.train.kernels.loss import compare
from forerun.train.kernels.rowwise import glu, rms_norm, rope, sum_shares, to_fp8

__all__ = [
    "attend_newest",
    "attend_spans",
    "compare",
    "convolve_block",
    "convolve_cells",
    "delta_packed",
    "delta_step",
    "draw",
    "glu",
    "rms_norm",
    "rope",
    "sum_shares",
    "to_fp8",
]
