"""Running single ops on a backend, and random inputs for them."""

import numpy as np
import pytest

from forerun.backends.cpu import isa
from forerun.backends.reference import ReferenceBackend
from forerun.weights import quant
from forerun.weights.stored import StoredTensor
from tests.support.extras import factors_of

REFERENCE = ReferenceBackend()

_PATHS = [f"cpu-{path.name}" for path in isa.supported()]
on_fewer_paths = pytest.mark.parametrize(
    "backend",
    [_PATHS[0], *({"cpu-avx2"} & {*_PATHS[1:]}), pytest.param("gpu", marks=pytest.mark.gpu)],
    indirect=True,
    scope="session",
)
"""For kernels that are dear to compile, and that differ only by the width of the registers."""


def in_halves(backend):
    """Whether it rounds weights, activations, queries and attention weights to F16 before multiplying."""
    return backend.name in ("cuda", "rocm")


def tolerance(backend):
    """For a product or attention: F32's usual one, or one rounding to F16."""
    return 2**-11 if in_halves(backend) else 1e-5


def examples(backend, count):
    """Fewer for Triton's interpreter, which is a thousand times slower."""
    return -(-count // 10) if "interpreter" in backend.describe() else count


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def ints(values):
    return np.array(values, np.int32)


def compiled(backend, declare, *largest):
    """`declare(backend)` returns `step(ops, *inputs)`, which returns a tuple. The results are copies."""
    step = declare(backend)
    backend.load()
    program = backend.compile(lambda ops, inputs: tuple(step(ops, *inputs)), largest)
    return lambda *inputs: [np.array(result) for result in program(inputs)]


def run(backend, declare, *inputs):
    return compiled(backend, declare, *inputs)(*inputs)


def assert_conforms(backend, declare, *inputs, tolerance=1e-5):
    """Each result is the reference's, within a share of its largest value."""
    pairs = zip(run(backend, declare, *inputs), run(REFERENCE, declare, *inputs), strict=True)
    for actual, expected in pairs:
        np.testing.assert_allclose(actual, expected, 0, tolerance * np.abs(expected).max(), strict=True)


def assert_same_bits(actual, expected):
    np.testing.assert_array_equal(actual.view(np.int32), expected.view(np.int32), strict=True)


def random_weights(kind, rows, columns, seed=0):
    """Random bytes, so that every code and subscale occurs. Blocks with wild scales are drawn again."""
    layout, random = quant.TYPES[kind], np.random.default_rng([seed, rows, columns])
    if layout.unpack is None:
        data = quant.quantize(kind, normal(rows, columns, seed=seed))
        return StoredTensor.from_bytes(kind, kind, (rows, columns), data)
    count, kept = rows * columns // layout.block, []
    while sum(map(len, kept)) < count:
        blocks = random.integers(0, 256, (16 * count, layout.block_bytes), np.uint8)
        factors = np.abs(factors_of(layout, blocks))
        kept.append(blocks[((factors > 2**-9) & (factors < 2**-1)).all(axis=1)])
    return StoredTensor.from_bytes(kind, kind, (rows, columns), np.concatenate(kept)[:count])
