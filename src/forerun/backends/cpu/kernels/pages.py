"""Writing, moving and multiplying the K/V of one page. `calls.Pages` gives the layout."""

from functools import cache, partial
from typing import Any

from numba import types

from forerun.backends.cpu.calls import STRIP, KeepCells, Pages, Rotate, Store
from forerun.backends.cpu.kernels import ir
from forerun.backends.cpu.kernels.ir import F16S, F32, FLOATS, INTS, Value
from forerun.backends.cpu.kernels.language import Pointer, floats, generated, helper, kernel
from forerun.backends.cpu.kernels.target import ISA
from forerun.backends.cpu.kernels.trees import SHARES, kept_path, last_draft, move_tasks
from forerun.backends.cpu.kernels.vectors import (
    ROUNDER,
    advance,
    as_halves,
    as_ints,
    index,
    larger,
    load,
    load_up_to,
    pointer_to,
    prefetch,
    row,
    smaller,
    square_root,
    store,
    store_halves,
)
from forerun.backends.cpu.layout import LANES
from forerun.backends.cpu.memory import LINE
from forerun.contracts.batch import PAGE
from forerun.contracts.kv_types import DIVISORS, ERROR_UNITS, KV_BLOCK, LARGEST_QUANTIZED, Coding

QUERIES = ISA.queries
CODES = ir.ir.VectorType(ir.I8, LANES)

_as_bytes = pointer_to(types.uint8)


@helper
def keys_at(pages: Pages, table: Pointer, page: int, head: int) -> Pointer:
    return advance(pages.data, table[page] * pages.page_stride + head * pages.head_stride)


@helper
def _scales(panel: Pointer, depth: int, bits: int) -> Pointer:
    return advance(panel, depth * PAGE * bits // 16)


@helper
def _key_column(keys: Pointer, offset: int, width: int) -> Pointer:
    """In F16."""
    return advance(keys, offset // LANES * width * LANES + offset % LANES)


@generated(floats, floats)
def _rotate_lanes(x: Value) -> Value:
    for gap in 1, 2, 4, 8:
        signs = Value(ir.ir.Constant(FLOATS, [-1.0 if lane & gap else 1.0 for lane in range(LANES)]))
        x = x * signs + x.shuffle(lane ^ gap for lane in range(LANES))
    return x


@helper
def _hadamard(out: Pointer, x: Pointer, size: int) -> None:
    """Orthonormal, of whole vectors."""
    for i in range(0, size, LANES):
        store(out, i, _rotate_lanes(load(x, i)))
    gap = LANES
    while gap < size:
        for i in range(0, size, LANES):
            if not i & gap:
                low, high = load(out, i), load(out, i + gap)
                store(out, i, low + high)
                store(out, i + gap, low - high)
        gap *= 2
    for i in range(0, size, LANES):
        store(out, i, load(out, i) * square_root(1 / size))


@kernel(Rotate)
def rotate(a: Rotate, task: int, _scratch: Pointer) -> None:
    for run in range(a.out.width // a.size):
        _hadamard(advance(row(a.out, task), run * a.size), advance(row(a.x, task), run * a.size), a.size)


def _nearest(x: Value) -> Value:
    return x + ROUNDER - ROUNDER


def _quantize_to(bits: int, block: list[Value], size: Value, codes: Value) -> None:
    limit = 2 ** (bits - 1)
    best: list[Value] = []
    for divisor in DIVISORS[bits]:
        scale = ir.widen_halves(ir.narrow_to_halves(size * (1 / divisor)))
        inverse = ir.like(1, FLOATS) / ir.select(scale.compare("!=", 0), scale, 1)
        levels = [x * inverse for x in block]
        rounded = [
            _nearest(smaller(larger(x, ir.like(-limit, FLOATS)), ir.like(limit - 1, FLOATS))) for x in levels
        ]
        low, high = (_nearest((x - y) * (x - y) * ERROR_UNITS) for x, y in zip(levels, rounded, strict=True))
        tried = [scale * scale * ir.fold(low + high, Value.__add__), *rounded, scale]
        best = [*map(partial(ir.select, tried[0].compare("<", best[0])), tried, best)] if best else tried
    for number, vector in enumerate(best[1:3]):
        ir.store((vector + ROUNDER).bits_as(INTS), codes, number * LINE)
    ir.store(ir.narrow_to_halves(best[3]), codes, 2 * LINE)


@generated(types.void, None, index, None)
def _quantize_block(x: Value, bits: Value, codes: Value) -> None:
    bound, zero = ir.like(LARGEST_QUANTIZED, FLOATS), ir.like(0, FLOATS)
    block = [smaller(larger(ir.load(FLOATS, x, at), zero - bound), bound) for at in (0, LINE)]
    top, bottom = (ir.like(ir.fold(pick(*block), pick), FLOATS) for pick in (larger, smaller))
    size = zero - ir.select((zero - bottom).compare(">=", top), bottom, top)
    for each in ir.cases(bits, [*DIVISORS]):
        _quantize_to(each, block, size, codes)


@helper
def _quantize(x: Pointer, bits: int, scratch: Pointer) -> int:
    """Returns one block's scale, and leaves its codes in the low bits of the scratch's words."""
    _quantize_block(x, bits, scratch)
    return as_halves(advance(scratch, KV_BLOCK))[0]


@helper
def _store_key(pages: Pages, keys: Pointer, offset: int, key: Pointer, scratch: Pointer) -> None:
    width, bits, codes = pages.head_dim, pages.key_bits, as_ints(scratch)
    if bits == 16:
        halves, column = as_halves(scratch), _key_column(keys, offset, width)
        for i in range(0, width, LANES):
            store_halves(halves, i, load(key, i))
        for i in range(0, width, 2):  # a key is spread over many cache lines, so ask for the next head's
            prefetch(column, pages.head_stride + i * LANES)
        for i in range(width):
            column[i * LANES] = halves[i]
        return
    for block in range(width // KV_BLOCK):
        scale = _quantize(advance(key, block * KV_BLOCK), bits, scratch)
        _scales(keys, width, bits)[block * PAGE + offset] = scale
        lines = KV_BLOCK * bits // 8
        out = advance(_as_bytes(keys), block * lines * PAGE + offset)
        for i in range(lines):
            prefetch(out, 2 * pages.head_stride + i * PAGE)
            out[i * PAGE] = codes[i] if bits == 8 else codes[2 * i] & 15 | codes[2 * i + 1] << 4


@helper
def _store_value(pages: Pages, values: Pointer, offset: int, value: Pointer, scratch: Pointer) -> None:
    width, bits, codes = pages.head_dim, pages.value_bits, as_ints(scratch)
    if bits == 16:
        for i in range(0, width, LANES):
            place = (i // STRIP * PAGE + offset) * STRIP + i % STRIP
            store_halves(values, place, load_up_to(value, i, width, 0.0))
            prefetch(values, pages.head_stride + place)
        return
    for start in range(0, width, KV_BLOCK):
        strip, scale = (
            advance(values, start // STRIP * pages.strip_stride),
            _quantize(advance(value, start), bits, scratch),
        )
        _scales(strip, STRIP, bits)[start % STRIP // KV_BLOCK * PAGE + offset] = scale
        out = advance(_as_bytes(strip), (offset * STRIP + start % STRIP) * bits // 8)
        for i in range(KV_BLOCK * bits // 8):
            out[i] = codes[i] if bits == 8 else codes[i] & 15 | codes[LANES + i] << 4


@kernel(Store)
def store_cells(a: Store, task: int, scratch: Pointer) -> None:
    cell, table = row(a.rows.cells, task)[0], row(a.rows.table, row(a.rows.slots, task)[0])
    for head in range(a.pages.heads):
        keys, start = keys_at(a.pages, table, cell // PAGE, head), head * a.pages.head_dim
        values = advance(keys, a.pages.values_start)
        _store_value(a.pages, values, cell % PAGE, advance(row(a.values, task), start), scratch)
        _store_key(a.pages, keys, cell % PAGE, advance(row(a.keys, task), start), scratch)


@helper
def _copy_spaced(target: Pointer, source: Pointer, count: int, step: int) -> None:
    for i in range(count):
        target[i * step] = source[i * step]


@helper
def _move_scales(target: Pointer, to: int, source: Pointer, offset: int, depth: int, bits: int) -> None:
    if bits < 16:
        new, old = advance(_scales(target, depth, bits), to), advance(_scales(source, depth, bits), offset)
        _copy_spaced(new, old, depth // KV_BLOCK, PAGE)


@helper
def _move_cell(pages: Pages, target: Pointer, to: int, source: Pointer, offset: int) -> None:
    """From one head's part of a page to another's."""
    width, bits, line = pages.head_dim, pages.key_bits, STRIP * pages.value_bits // 16
    if bits == 16:
        _copy_spaced(_key_column(target, to, width), _key_column(source, offset, width), width, LANES)
    else:
        new, old = advance(_as_bytes(target), to), advance(_as_bytes(source), offset)
        _copy_spaced(new, old, width * bits // 8, PAGE)
    _move_scales(target, to, source, offset, width, bits)
    for strip in range(pages.strips):
        start = pages.values_start + strip * pages.strip_stride
        _copy_spaced(advance(target, start + to * line), advance(source, start + offset * line), line, 1)
        _move_scales(advance(target, start), to, advance(source, start), offset, STRIP, pages.value_bits)


@kernel(KeepCells, move_tasks)
def keep_cells(a: KeepCells, task: int, _scratch: Pointer) -> None:
    slot, first, path = kept_path(a.kept, task)
    table = row(a.kept.rows.table, slot)
    for head in range(task % SHARES, a.pages.heads, SHARES):
        to = first
        for cell in range(first, first + last_draft(path) + 1):
            if path >> cell - first & 1:
                if cell != to:
                    source = keys_at(a.pages, table, cell // PAGE, head)
                    _move_cell(
                        a.pages, keys_at(a.pages, table, to // PAGE, head), to % PAGE, source, cell % PAGE
                    )
                to += 1


def _codes(panel: Value, offset: Value, bits: int, upper: int) -> Value:
    """Sixteen, as floats. Of 4-bit codes, those in the bytes' `upper` halves or in their lower."""
    wide = Value(ir.builder().sext(ir.load(CODES, panel, offset).llvm, INTS))
    if bits == 4 and "avx512f" in ISA.needs:  # a table in a register saves a shift and the conversion
        levels = Value(ir.ir.Constant(FLOATS, [float((code ^ 8) - 8) for code in range(LANES)]))
        return ir.call("llvm.x86.avx512.permvar.sf.512", FLOATS, levels, wide >> 4 if upper else wide)
    if bits == 4:
        wide = wide.shift_signed(4) if upper else (wide << 28).shift_signed(28)
    return wide.to_floats()


def _lines(panel: Value, depth: Value, bits: int, of_keys: bool, vectors: range) -> Any:
    """Loops over a panel's lines, and yields each one's number and vectors within the loop."""
    if bits == 16:
        line, apart = (LANES, depth * LANES) if of_keys else (STRIP, ir.like(LANES, ir.I64))
        with ir.repeat(depth) as k:
            yield k, {v: ir.widen_halves(ir.load(F16S, panel, (k * line + apart * v) * 2)) for v in vectors}
    elif of_keys:
        with ir.repeat(depth >> 5) as block:
            at, together = depth * (PAGE * bits // 8) + block * (2 * PAGE), 8 // bits
            scales = {v: ir.widen_halves(ir.load(F16S, panel, at + 2 * LANES * v)) for v in vectors}
            with ir.repeat(KV_BLOCK // together) as i:
                pair = block * (KV_BLOCK // together) + i
                for upper in range(together):
                    codes = {v: _codes(panel, pair * PAGE + LANES * v, bits, upper) for v in vectors}
                    yield pair * together + upper, {v: codes[v] * scales[v] for v in vectors}
    else:
        widened, line = ir.local(2 * PAGE // LANES), STRIP * bits // 8
        for n in {v // 2 * 4 + quarter for v in vectors for quarter in range(4)}:
            ir.store(ir.widen_halves(ir.load(F16S, panel, PAGE * line + 2 * LANES * n)), widened, LINE * n)
        with ir.repeat(depth) as k:
            codes = {v: _codes(panel, k * line + v * bits // 8 * LANES, bits, v % 2) for v in vectors}
            yield k, {v: codes[v] * ir.load(F32, widened, (k + v // 2 * PAGE) * 4) for v in vectors}


@cache
def accumulator(bits: int, of_keys: bool) -> Any:
    line_bytes = Coding(bits).nbytes(STRIP)
    requests = -(-line_bytes // LINE)

    @generated(types.void, None, index, None, index, index, None, index, None)
    def accumulate(
        out: Value,
        out_stride: Value,
        x: Value,
        x_stride: Value,
        count: Value,
        panel: Value,
        depth: Value,
        upcoming: Value,
    ) -> None:
        """`x[count, depth] @ panel[depth, 64]`, added to `out` for a panel of values. Warms `upcoming`."""
        for queries in ir.cases(count, range(1, QUERIES + 1)):
            for first in range(0, 4, ISA.span):
                vectors = range(first, first + ISA.span)
                places = {
                    (q, v): ir.at(out, out_stride * (4 * q) + v * LINE)
                    for q in range(queries)
                    for v in vectors
                }
                sums = {
                    key: ir.Variable(ir.like(0, FLOATS) if of_keys else ir.load(FLOATS, at))
                    for key, at in places.items()
                }
                for k, cells in _lines(panel, depth, bits, of_keys, vectors):
                    for request in range(requests if first == 0 else 0):
                        ir.prefetch(upcoming, k * line_bytes + request * line_bytes // requests, 2)
                    factors = [ir.load(F32, x, (x_stride * q + k) * 4) for q in range(queries)]
                    for (q, v), total in sums.items():
                        total.value = ir.fma(cells[v], factors[q], total.value)
                for key, at in places.items():
                    ir.store(sums[key].value, at)

    return accumulate
