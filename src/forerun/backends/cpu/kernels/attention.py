"""Paged attention on F16 keys and values; `calls.Pages` gives their layout.

A query's softmax is computed for each span of `SPLIT` cells, and these *partials* are folded from left to
right. Hidden cells weigh exactly zero. So the result is the same whether the spans are separate tasks (few
rows, many threads) or one task folds them as it goes (many rows, little memory), and whoever shares the task.
"""

from typing import Any

from numba import types

from forerun.backends.cpu.calls import ATTENTION_ROWS, SPLIT, STRIP, Attend, Cells, Pages, Store
from forerun.backends.cpu.kernels import ir
from forerun.backends.cpu.kernels.ir import F16S, F32, FLOATS, Value
from forerun.backends.cpu.kernels.language import Pointer, generated, helper, kernel
from forerun.backends.cpu.kernels.target import ISA
from forerun.backends.cpu.kernels.vectors import (
    advance,
    as_halves,
    count_from,
    exp,
    fma,
    index,
    load,
    load_up_to,
    maximum,
    peak,
    prefetch,
    row,
    spread,
    store,
    store_halves,
    total,
    where,
)
from forerun.backends.cpu.layout import LANES
from forerun.backends.cpu.memory import LINE
from forerun.contracts.batch import PAGE

QUERIES = ISA.queries
HIDDEN = -1e30  # the score of a cell that a query may not see


@helper
def _keys(pages: Pages, table: Pointer, page: int, head: int) -> Pointer:
    return advance(pages.data, table[page] * pages.page_stride + head * pages.head_stride)


@kernel(Store)
def store_cells(a: Store, task: int, scratch: Pointer) -> None:
    cell, table = row(a.rows.cells, task)[0], row(a.rows.table, row(a.rows.slots, task)[0])
    offset, width, halves = cell % PAGE, a.pages.head_dim, as_halves(scratch)
    for head in range(a.pages.heads):
        key, value = advance(row(a.keys, task), head * width), advance(row(a.values, task), head * width)
        keys = _keys(a.pages, table, cell // PAGE, head)
        for i in range(0, width, LANES):
            store_halves(halves, i, load(key, i))
            place = PAGE * width + (i // STRIP * PAGE + offset) * STRIP + i % STRIP
            store_halves(keys, place, load_up_to(value, i, width, 0.0))
            prefetch(keys, a.pages.head_stride + place)
        column = advance(keys, offset // LANES * width * LANES + offset % LANES)
        for i in range(0, width, 2):  # a key is spread over many cache lines, so ask for the next head's
            prefetch(column, a.pages.head_stride + i * LANES)
        for i in range(width):
            column[i * LANES] = halves[i]


def _accumulator(row_stride: int) -> Any:
    @generated(types.void, None, index, None, index, index, None, index, index, index, None)
    def accumulate(
        out: Value,
        out_stride: Value,
        x: Value,
        x_stride: Value,
        count: Value,
        page: Value,
        vector_stride: Value,
        depth: Value,
        keep: Value,
        upcoming: Value,
    ) -> None:
        """`out[count, 64] = (out if keep else 0) + x[count, depth] @ page[depth, 64]`. Warms `upcoming`."""
        for queries in ir.cases(count, range(1, QUERIES + 1)):
            for first in range(0, 4, ISA.span):
                vectors = range(first, first + ISA.span)
                places = {
                    (q, v): ir.at(out, out_stride * (4 * q) + v * LINE)
                    for q in range(queries)
                    for v in vectors
                }
                kept = keep.compare("!=", 0)
                sums = {
                    key: ir.Variable(ir.select(kept, ir.load(FLOATS, at), 0)) for key, at in places.items()
                }
                with ir.repeat(depth) as k:
                    if first == 0:
                        ir.prefetch(upcoming, k * (2 * LINE), 2)
                        ir.prefetch(upcoming, k * (2 * LINE) + LINE, 2)
                    bits = {v: ir.load(F16S, page, (k * row_stride + vector_stride * v) * 2) for v in vectors}
                    cells = {v: ir.widen_halves(half) for v, half in bits.items()}
                    factors = [ir.load(F32, x, (x_stride * q + k) * 4) for q in range(queries)]
                    for (q, v), partial in sums.items():
                        partial.value = ir.fma(cells[v], factors[q], partial.value)
                for key, at in places.items():
                    ir.store(sums[key].value, at)

    return accumulate


_score = _accumulator(LANES)
_weigh = _accumulator(STRIP)


@helper
def _partial_size(a: Attend) -> int:
    return a.pages.strips * STRIP + 2 * LANES


@helper
def _clear(partial: Pointer, size: int) -> None:
    for i in range(0, size, LANES):
        store(partial, i, spread(0))
    store(partial, size - 2 * LANES, spread(HIDDEN))


@helper
def _fold(into: Pointer, partial: Pointer, size: int) -> None:
    """Folding a cleared partial changes no bit, and nor does folding into one."""
    top = size - 2 * LANES
    highest = maximum(load(into, top), load(partial, top))
    old, new = exp(load(into, top) - highest), exp(load(partial, top) - highest)
    for i in range(0, size, LANES):
        store(into, i, fma(load(partial, i), new, load(into, i) * old))
    store(into, top, highest)


@helper
def _visible(a: Attend, number: int) -> tuple[int, int]:
    first = max(0, row(a.rows.cells, number)[0] + 1 - a.window) if a.window else 0
    return first, row(a.rows.kv_lens, number)[0]


@helper
def _cap(scores: Pointer, cells: int, scale: float, softcap: float) -> None:
    """`tanh(score * scale / softcap)`"""
    for i in range(0, cells, LANES):
        store(scores, i, 1 - 2 / (1 + exp(load(scores, i) * (2 * scale / softcap))))


@helper
def _softmax(scores: Pointer, cells: int, first: int, end: int, scale: float, tail: Pointer) -> None:
    """Turn scores into weights, zero outside `first` to `end`. `tail` gets the peak and the total weight."""
    highest = spread(HIDDEN)
    for i in range(0, cells, LANES):
        seen = (count_from(i) >= first) & (count_from(i) < end)
        scaled = where(seen, load(scores, i) * scale, 4 * HIDDEN)
        store(scores, i, scaled)
        highest = maximum(scaled, highest)
    highest, weight = spread(peak(highest)), spread(0)
    for i in range(0, cells, LANES):
        weights = exp(load(scores, i) - highest)
        store(scores, i, weights)
        weight += weights
    store(tail, 0, highest)
    store(tail, LANES, spread(total(weight)))


@helper
def _span(a: Attend, first_row: int, query: int, count: int, head: int, span: int, work: Pointer) -> Pointer:
    """One span's partials for `count` queries of a sequence, numbered by row and then within the group."""
    width, size = a.pages.head_dim, _partial_size(a)
    group = a.queries.width // width // a.pages.heads
    scores, partials = work, advance(work, QUERIES * SPLIT)
    queries = advance(partials, QUERIES * size)
    origin, cells, kv_len, first_page = span * SPLIT, 0, 0, SPLIT // PAGE
    for q in range(count):
        number, member = first_row + (query + q) // group, (query + q) % group
        source = advance(row(a.queries, number), (head * group + member) * width)
        for i in range(0, width, LANES):
            store(queries, q * width + i, load(source, i))
        _clear(advance(partials, q * size), size)
        first, end = _visible(a, number)
        if first < origin + SPLIT:
            cells, kv_len = max(cells, min(end - origin, SPLIT)), max(kv_len, end)
            first_page = min(first_page, max(first - origin, 0) // PAGE)

    table = advance(row(a.rows.table, row(a.rows.slots, first_row)[0]), origin // PAGE)
    pages = -(-cells // PAGE)
    for page in range(first_page, pages):
        keys = _keys(a.pages, table, page, head)
        upcoming = advance(keys, PAGE * width)  # this page's values, unless there are more keys
        if page + 1 < pages:
            upcoming = _keys(a.pages, table, page + 1, head)
        elif page > first_page:
            upcoming = advance(_keys(a.pages, table, first_page, head), PAGE * width)
        _score(
            advance(scores, page * PAGE),
            SPLIT,
            queries,
            width,
            count,
            keys,
            width * LANES,
            width,
            0,
            upcoming,
        )
    for q in range(count):
        first, end = _visible(a, first_row + (query + q) // group)
        tail = advance(partials, (q + 1) * size - 2 * LANES)
        if a.softcap:
            _cap(advance(scores, q * SPLIT), cells, a.scale, a.softcap)
        scale = a.softcap if a.softcap else a.scale
        _softmax(advance(scores, q * SPLIT), cells, first - origin, end - origin, scale, tail)
    for page in range(first_page, pages):
        values = advance(_keys(a.pages, table, page, head), PAGE * width)
        if page + 1 < pages:
            upcoming = advance(_keys(a.pages, table, page + 1, head), PAGE * width)
        elif origin + SPLIT < kv_len:
            upcoming = _keys(a.pages, table, page + 1, head)
        else:
            upcoming = _keys(a.pages, advance(table, -(origin // PAGE)), 0, head + 1)
        weights, depth = advance(scores, page * PAGE), min(PAGE, cells - page * PAGE)
        for strip in range(a.pages.strips):
            out, at = advance(partials, strip * STRIP), strip * PAGE * STRIP
            _weigh(
                out, size, weights, SPLIT, count, advance(values, at), LANES, depth, 1, advance(upcoming, at)
            )
    return partials


@helper
def _tile_end(rows: Cells, first: int, band_end: int) -> int:
    """A *tile* is the neighbouring rows of one sequence within a band of `ATTENTION_ROWS`."""
    end = first + 1
    while end < band_end and row(rows.slots, end)[0] == row(rows.slots, first)[0]:
        end += 1
    return end


@helper
def _spans(a: Attend, first: int, end: int) -> tuple[int, int]:
    """The range of spans that any of these rows sees."""
    lowest, highest = _visible(a, first)
    for number in range(first + 1, end):
        start, stop = _visible(a, number)
        lowest, highest = min(lowest, start), max(highest, stop)
    return lowest // SPLIT, -(-highest // SPLIT)


@helper
def _shares(a: Attend) -> int:
    """How many tasks share a query: one for each span if their partials fit, or else one."""
    rows, spans, first = a.out.length[0], 0, 0
    while first < rows:
        end = _tile_end(a.rows, first, min((first // ATTENTION_ROWS + 1) * ATTENTION_ROWS, rows))
        start, stop = _spans(a, first, end)
        spans, first = max(spans, stop - start), end
    return spans if rows * spans <= a.room else 1


@helper
def _tasks(a: Attend) -> int:
    return -(-a.out.length[0] // ATTENTION_ROWS) * a.pages.heads * _shares(a)


@kernel(Attend, _tasks)
def attend(a: Attend, task: int, scratch: Pointer) -> None:
    """One K/V head, for up to 16 rows, over one span or all of them."""
    rows, shares, size = a.out.length[0], _shares(a), _partial_size(a)
    heads = a.queries.width // a.pages.head_dim
    group, bands = heads // a.pages.heads, -(-rows // ATTENTION_ROWS)
    share, band, head = task % shares, task // shares % bands, task // shares // bands
    first, band_end = band * ATTENTION_ROWS, min((band + 1) * ATTENTION_ROWS, rows)
    while first < band_end:
        end = _tile_end(a.rows, first, band_end)
        queries, (start, stop) = (end - first) * group, _spans(a, first, end)
        for span in range(start + share, start + share + 1 if shares > 1 else stop):
            for query in range(0, queries, QUERIES):
                count = min(QUERIES, queries - query)
                partials = _span(a, first, query, count, head, span, scratch)
                for q in range(count):
                    number, member = first + (query + q) // group, (query + q) % group
                    into = advance(
                        a.partials, ((number * shares + share) * heads + head * group + member) * size
                    )
                    if span == start + share:
                        _clear(into, size)
                    _fold(into, advance(partials, q * size), size)
        first = end


@kernel(Attend)
def gather(a: Attend, task: int, scratch: Pointer) -> None:
    """Fold one row's partials, and divide by the weight."""
    shares, size, width = _shares(a), _partial_size(a), a.pages.head_dim
    heads, out = a.queries.width // width, row(a.out, task)
    for head in range(heads):
        _clear(scratch, size)
        for share in range(shares):
            _fold(scratch, advance(a.partials, ((task * shares + share) * heads + head) * size), size)
        if a.sinks.width:
            sink = advance(scratch, size)
            _clear(sink, size)
            store(sink, size - 2 * LANES, spread(a.sinks.data[head]))
            store(sink, size - LANES, spread(1))
            _fold(scratch, sink, size)
        inverse = 1 / load(scratch, size - LANES)
        for i in range(0, width, LANES):
            store(out, head * width + i, load(scratch, i) * inverse)
