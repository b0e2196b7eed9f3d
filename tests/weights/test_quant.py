"""`weights.quant` and `weights.stored`, against the `gguf` package."""

import gguf
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from forerun.weights import stored
from forerun.weights.quant import BASIC_TYPES, TYPES, dequantize, quantize
from forerun.weights.stored import StoredTensor
from tests.support.extras import factors_of

NEWER_THAN_THE_PACKAGE = ("Q1_0", "Q2_0")
KNOWN = [kind for kind in TYPES if kind not in NEWER_THAN_THE_PACKAGE]
QUANTIZED = [kind for kind in KNOWN if TYPES[kind].unpack]


def random_blocks(kind, count):
    """Any bits at all, except infinite or NaN factors."""
    layout = TYPES[kind]
    data = np.random.default_rng(0).integers(0, 256, (count, layout.block_bytes), np.uint8)
    data[0], data[1] = 0, 0xFB
    return data[(np.abs(factors_of(layout, data)) < 1e37).all(axis=1)]


def rebuild(layout, data):
    """The formula in `weights/quant.py`, and nothing else."""
    blocks, factors = layout.unpack(data), np.float32(factors_of(layout, data) * layout.unit)
    scale, minimum = np.hsplit(factors, 2) if layout.minimums else (factors, np.float32(0))
    groups = layout.block // layout.group
    if layout.subbits:
        subscales = blocks.subscales.astype(np.float32)
        scale = scale * (subscales[:, :groups] - layout.subzero)
        if layout.minimums:
            minimum = -minimum * subscales[:, groups:]
    codes = np.array(layout.codebook)[blocks.codes] if layout.codebook else blocks.codes
    codes = codes.astype(np.float32).reshape(len(codes), groups, layout.group)
    return (scale[..., None] * (codes - layout.zero) + np.asarray(minimum)[..., None]).reshape(len(codes), -1)


@pytest.mark.parametrize("kind", KNOWN)
def test_block_sizes_are_ggufs(kind):
    assert (TYPES[kind].block, TYPES[kind].block_bytes) == gguf.GGML_QUANT_SIZES[
        gguf.GGMLQuantizationType[kind]
    ]


@pytest.mark.parametrize("kind", QUANTIZED)
def test_unpacked_blocks_give_exactly_ggufs_values(kind):
    layout, data = TYPES[kind], random_blocks(kind, 500)
    assert len(data) > 400
    expected = gguf.dequantize(data, gguf.GGMLQuantizationType[kind])
    np.testing.assert_array_equal(rebuild(layout, data), expected)
    np.testing.assert_array_equal(dequantize(kind, data), expected)


@pytest.mark.parametrize(("kind", "block", "levels"), [("Q1_0", 128, (-1, 1)), ("Q2_0", 64, (-1, 0, 1, 2))])
def test_types_of_one_scale_and_a_run_of_fields(kind, block, levels):
    """An F16 scale, then 128 bits, of which the first weight has the lowest."""
    data, bits = random_blocks(kind, 50), 128 // block
    expected = [
        [
            levels[int.from_bytes(each[2:].tobytes(), "little") >> bits * n & len(levels) - 1]
            for n in range(block)
        ]
        for each in data
    ] * data[:, :2].copy().view(np.float16).astype(np.float32)
    np.testing.assert_array_equal(rebuild(TYPES[kind], data), expected)
    np.testing.assert_array_equal(dequantize(kind, data), expected)


def test_every_type_that_gguf_dequantizes_is_here():
    assert {kind.name for kind in gguf.quants._type_traits} <= TYPES.keys()


@pytest.mark.parametrize("kind", [kind for kind in QUANTIZED if kind in BASIC_TYPES])
def test_unpacked_fields_have_the_declared_widths(kind):
    layout, data = TYPES[kind], random_blocks(kind, 500)
    codes, factors, subscales = layout.unpack(data)
    levels = 2 if layout.minimums else 1
    assert (codes.dtype, codes.shape[1], codes.max()) == (np.uint8, layout.block, 2**layout.bits - 1)
    assert (factors.dtype, factors.shape[1]) == (np.uint8, 2 * levels)
    assert (subscales is None) == (layout.subbits == 0)
    if layout.subbits:
        groups = levels * layout.block // layout.group
        assert (subscales.dtype, subscales.shape[1], subscales.max()) == (
            np.uint8,
            groups,
            2**layout.subbits - 1,
        )


@pytest.mark.parametrize("kind", ["F32", "F16", "BF16"])
def test_every_16_bit_pattern_widens_as_in_gguf(kind):
    data = np.arange(1 << 16, dtype=np.uint16).view(np.uint8).reshape(64, -1)
    np.testing.assert_array_equal(
        dequantize(kind, data), gguf.dequantize(data, gguf.GGMLQuantizationType[kind])
    )


VALUES = np.random.default_rng(1).normal(size=(24, 64)).astype(np.float32)


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_0", "F16", "BF16"])
def test_rounding_in_chunks_equals_rounding_at_once(kind, monkeypatch):
    monkeypatch.setattr(stored, "CHUNK_VALUES", 5 * 64)
    monkeypatch.setattr(stored, "ROUNDED_VALUES", 2 * 64)
    number = gguf.GGMLQuantizationType[kind]
    rounded = gguf.quantize(VALUES, number)
    tensor = StoredTensor.from_floats("w", VALUES).quantized(kind)
    assert tensor.nbytes == rounded.nbytes
    np.testing.assert_array_equal(tensor.floats(), gguf.dequantize(rounded, number))


@given(
    st.lists(st.floats(-(2.0**20), 2.0**20, width=32).filter(lambda x: not 0 < abs(x) < 1e-30), max_size=64)
)
@example([127.0, 0.5, -0.5, 1.5, 2.5, -126.5, float(np.nextafter(np.float32(0.5), np.float32(0)))])
def test_rounding_to_q8_0_gives_ggufs_bytes(values):
    rows = np.array([values + [0.0] * (64 - len(values))], np.float32)
    np.testing.assert_array_equal(quantize("Q8_0", rows), gguf.quantize(rows, gguf.GGMLQuantizationType.Q8_0))


@given(st.lists(st.integers(0, len(VALUES) - 1), min_size=1, max_size=40))
def test_taken_rows_move_without_loss(order):
    tensor = StoredTensor.from_floats("w", VALUES).quantized("Q4_0")
    np.testing.assert_array_equal(tensor.take_rows(np.array(order)).floats(), tensor.floats()[order])


@given(st.integers(0, 24), st.integers(0, 24))
def test_cut_and_stacked_rows_are_the_same(start, count):
    tensor, stop = StoredTensor.from_floats("w", VALUES), min(start + count, 24)
    stack = StoredTensor.stacked("w", tensor.cut(4))
    assert stack.shape == (4, 6, 64) and len({part.origin for part in tensor.cut(4)}) == 4
    np.testing.assert_array_equal(stack.read(start, stop), tensor.read(start, stop))


def test_an_empty_range_of_rows_can_be_read():
    tensor = StoredTensor.from_floats("w", VALUES).take_rows(np.arange(4))
    assert tensor.read(2, 2).shape == (0, 256)


def test_origins_differ_when_the_bytes_do():
    tensor = StoredTensor.from_floats("w", VALUES)
    variants = [
        tensor,
        StoredTensor.from_floats("w", VALUES + 1),
        tensor.quantized("Q8_0"),
        tensor.quantized("Q4_0"),
        tensor.take_rows(np.array([0, 1])),
        tensor.take_rows(np.array([1, 0])),
    ]
    assert len({variant.origin for variant in variants}) == len(variants)
