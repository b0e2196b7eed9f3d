"""Quantized K/V: its rounding against GGUF's own, and attention over it against the reference backend."""

import gguf
import numpy as np
import pytest

from forerun.backends.reference.rounding import quantized, rotated
from forerun.contracts.batch import PAGE, Rows
from forerun.contracts.kv_types import BITS, KeyValueTypes
from forerun.contracts.state import KeyValues
from tests.support.engines import GPU
from tests.support.ops import (
    REFERENCE,
    assert_conforms,
    assert_same_bits,
    compiled,
    ints,
    normal,
    on_fewer_paths,
    run,
    tolerance,
)

MIXED = [("q8_0", "q4_0"), ("q4_0", "q8_0")]
"""Between them they take every branch of the kernels, and each further pair would be compiled anew."""


def sylvester(size):
    return np.float32([[(-1) ** (i & j).bit_count() for j in range(size)] for i in range(size)]) / size**0.5


@pytest.mark.parametrize(("kind", "share"), [("q8_0", 1), ("q4_0", 0.92)])
def test_the_rounding_is_at_least_as_close_as_that_of_the_gguf_type(kind, share):
    x, theirs = normal(64, 128), gguf.GGMLQuantizationType[kind.upper()]
    ours, expected = quantized(x, BITS[kind]), gguf.dequantize(gguf.quantize(x, theirs), theirs)
    assert 0.8 < np.square(ours - x).sum() / np.square(expected - x).sum() <= share


def test_the_rotation_is_hadamards():
    x = normal(3, 192)
    np.testing.assert_allclose(rotated(x, 64), (x.reshape(-1, 64) @ sylvester(64)).reshape(3, -1), atol=1e-5)


def causal(count):
    cells = ints(range(count))
    return Rows(cells, cells, 0 * cells, cells, cells + 1, ints([range(-(-count // PAGE))[::-1]]))


def layer(spec, states=None):
    def declare(backend):
        state = backend.state((KeyValues(1, 8), spec), 8)
        if states is not None:
            states.append(state)

        def step(ops, q, k, v, rows):
            ops.store(state.caches[1], k, v, rows)
            return [ops.attention(q, state.caches[1], rows, spec.head_dim**-0.5)]

        return step

    return declare


def inputs(spec, count):
    """Sixteenths, which every backend rotates to the same bits, and so rounds alike."""
    width = spec.heads * spec.head_dim
    return [
        np.rint(16 * normal(count, size, seed=seed)) / 16
        for seed, size in enumerate((2 * width, width, width))
    ]


@pytest.mark.parametrize(
    ("types", "heads", "head_dim", "count"),
    [(MIXED[0], 2, 128, 300), (MIXED[1], 3, 96, 130), (MIXED[1], 1, 256, 70), (MIXED[0], 1, 32, 9)],
)
@on_fewer_paths
def test_attention_is_the_references(backend, types, heads, head_dim, count):
    spec = KeyValues(heads, head_dim, types=KeyValueTypes(*types))
    assert_conforms(
        backend, layer(spec), *inputs(spec, count), causal(count), tolerance=4 * tolerance(backend)
    )


@pytest.mark.parametrize("types", MIXED)
@pytest.mark.parametrize("backend", [GPU], indirect=True, scope="session")
def test_one_row_has_the_bits_of_many_however_long_the_context(backend, types):
    """Two pages make up all of it. A split of the last row has more than the 32 blocks of one lookup."""
    spec, count = KeyValues(1, 128, types=KeyValueTypes(*types)), 20
    last = 34 * (backend.device.tuning.splits - 1) * PAGE
    table = ints(np.random.default_rng(0).integers(2, size=(1, last // PAGE + 1)))
    cells = ints([*range(last - count + 3, last + 1), 3, PAGE + 40][::-1])
    (q, k, v), both = inputs(spec, 2 * PAGE), causal(2 * PAGE)

    def declare(backend):
        [cache] = backend.state((spec,), 2).caches

        def step(ops, k, v, stored, q, rows):
            ops.store(cache, k, v, stored)
            return [ops.attention(q, cache, rows, spec.head_dim**-0.5)]

        return step

    def given(stored, chosen):
        rows = Rows(cells[chosen], cells[chosen], 0 * cells[chosen], cells[chosen], cells[chosen] + 1, table)
        filled = Rows(*(column[:stored] for column in both[:5]), both.pages)
        return k[:stored], v[:stored], filled, q[:count][chosen], rows

    everything = given(2 * PAGE, slice(None))
    step = compiled(backend, declare, *everything)
    [whole], [expected] = step(*everything), run(REFERENCE, declare, *everything)
    np.testing.assert_allclose(whole, expected, 0, 4 * tolerance(backend) * np.abs(expected).max())
    for row in range(3):
        assert_same_bits(step(*given(0, [row]))[0], whole[[row]])


def test_rotation_keeps_a_few_large_columns_from_drowning_the_rest():
    q, k, v = inputs(KeyValues(1, 128), 40)
    k[:, ::32], q[:, ::32] = 12, 0
    exact, rounded = (
        compiled(REFERENCE, layer(KeyValues(1, 128, types=types)), q, k, v, causal(40))(q, k, v, causal(40))[
            0
        ]
        for types in (KeyValueTypes(), KeyValueTypes("q4_0", "f16"))
    )
    [unrotated] = compiled(REFERENCE, layer(KeyValues(1, 128)), q, k, v, causal(40))(
        q, quantized(k, 4), v, causal(40)
    )
    assert 0 < np.std(rounded - exact) < np.std(unrotated - exact) * 0.7


@pytest.mark.parametrize("types", MIXED)
@on_fewer_paths
def test_a_row_has_the_same_bits_after_wild_drafts_and_from_a_saved_page(backend, types):
    spec, states, rows = KeyValues(1, 64, types=KeyValueTypes(*types)), [], causal(12)
    q, k, v = inputs(spec, 12)
    step = compiled(backend, layer(spec, states), q, k, v, rows)
    [whole], page = step(q, k, v, rows), states[0].read_page(0)
    one = Rows(*(column[8:9] for column in rows[:5]), rows.pages)
    wild = np.float32([np.inf, np.nan, -1e38])[:, None]
    with np.errstate(all="ignore"):
        step(q[9:], k[9:] * wild, v[9:] * wild, Rows(*(column[9:] for column in rows[:5]), rows.pages))
    assert_same_bits(step(q[8:9], k[8:9], v[8:9], one)[0], whole[8:9])
    states[0].write_page(5, page)
    assert_same_bits(step(q[8:9], k[8:9], v[8:9], one._replace(pages=ints([[5]])))[0], whole[8:9])


@pytest.mark.parametrize(("head_dim", "bits"), [(128, 8.5 + 4.5), (80, 32)])
@on_fewer_paths
def test_a_page_takes_its_bits_unless_heads_are_not_whole_blocks(backend, head_dim, bits):
    quantized, plain = (
        KeyValues(2, head_dim, types=types) for types in (KeyValueTypes(*MIXED[0]), KeyValueTypes())
    )
    assert backend.page_bytes((quantized,)) == backend.page_bytes((plain,)) * bits / 32
