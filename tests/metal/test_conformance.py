"""The one conformance suite, `tests/backends`, with this folder's backend."""

from importlib import import_module

import numpy as np
import pytest

pytestmark = pytest.mark.metal

EVERYDAY = ("products", "rowwise", "recurrent", "experts", "sampling")
"""The parts that also run without `--metal`."""

for part in (*EVERYDAY, "attention", "latent"):
    tests = {
        name: test
        for name, test in vars(import_module(f"tests.backends.test_{part}")).items()
        if name.startswith("test_")
    }
    marks = [pytest.mark.everyday] if part in EVERYDAY else []
    name = f"Test{part.title()}"
    globals()[name] = type(
        name, (), {"pytestmark": marks} | {key: staticmethod(test) for key, test in tests.items()}
    )


def assert_nearly_same(actual, expected):
    """Integers must be equal, and floats within the suite's tolerance."""
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=0) if expected.dtype.kind == "f" else 0
    np.testing.assert_allclose(actual, expected, 0, 1e-5 * largest, strict=True)


@pytest.fixture(autouse=True)
def no_identity(request, monkeypatch):
    """The same bits are not promised on MLX, which picks its kernels by the number of rows."""
    monkeypatch.setitem(request.function.__globals__, "assert_same_bits", assert_nearly_same)
