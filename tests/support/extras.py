"""For tests of what a backend may lack."""

import numpy as np
import pytest


def need(backend, *kinds, every_path=False):
    """Skip what the backend lacks. Compiling is slow, so most tests also skip the CPU's slower paths."""
    if missing := sorted({*kinds} - backend.capabilities.weight_types):
        pytest.skip(f"the {backend.name} backend lacks {', '.join(missing)}")
    if backend.name == "cpu" and not every_path:
        from forerun.backends.cpu import isa

        if isa.supported()[0].name not in backend.describe():
            pytest.skip("only on the fastest path")


def factors_of(layout, blocks):
    """`[blocks, factors]`, as numbers."""
    factors = np.ascontiguousarray(layout.unpack(blocks).factors)
    return 2.0 ** (factors - 127.0) if layout.exponents else np.float64(factors.view(np.float16))
