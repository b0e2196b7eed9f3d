"""The one conformance suite, `tests/backends`, with this folder's backend."""

from importlib import import_module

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


@pytest.fixture(autouse=True)
def no_identity(request, monkeypatch):
    """A test is skipped at its first comparison of bits. What it checks before that must still hold."""
    reason = f"{request.node.originalname}: the same bits are not promised on MLX"
    monkeypatch.setitem(request.function.__globals__, "assert_same_bits", lambda *_: pytest.skip(reason))
