"""Paged attention. `pages.py` reads the keys and values.

A query's softmax is computed for each span of `SPLIT` cells, and these *partials* are folded from left to
right. Hidden cells weigh exactly zero. So the result is the same whether the spans are separate tasks (few
rows, many threads) or one task folds them as it goes (many rows, little memory), and whoever shares the task.

A row of a tree has its scores moved from its ancestors' cells to their positions for the softmax, and the
weights moved back. The values are summed in rising cells, which on any path is the order of the positions.
"""

from collections.abc import Callable
from typing import Any

from forerun.backends.cpu.calls import ATTENTION_ROWS, SPLIT, STRIP, Attend, Cells
from forerun.backends.cpu.kernels.language import Pointer, helper, kernel
from forerun.backends.cpu.kernels.pages import QUERIES, accumulator, keys_at
from forerun.backends.cpu.kernels.trees import is_displaced, last_draft, path_of
from forerun.backends.cpu.kernels.vectors import (
    advance,
    count_from,
    exp,
    fma,
    load,
    maximum,
    peak,
    row,
    spread,
    store,
    total,
    where,
)
from forerun.backends.cpu.layout import LANES
from forerun.contracts.batch import PAGE

HIDDEN = -1e30  # the score of a cell that a query may not see

SCORES = SPLIT + PAGE
"""Room for one query's. A draft whose position is in a span may lie in a cell of the next page."""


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
    end = row(a.rows.kv_lens, number)[0]
    if not a.window:
        return 0, end
    return max(
        0, (end if path_of(a.rows.paths, number) else row(a.rows.cells, number)[0] + 1) - a.window
    ), end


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
def _weights(a: Attend, number: int, scores: Pointer, origin: int, cells: int, tail: Pointer) -> None:
    """Of row `number`, in place of its scores for so many cells from `origin` on."""
    (first, end), path = _visible(a, number), path_of(a.rows.paths, number)
    drafts = last_draft(path) + 1 if is_displaced(path) else 0
    start = place = row(a.rows.cells, number)[0] + 1 - drafts - origin
    for draft in range(drafts):
        if path >> draft & 1:
            if 0 <= place < SPLIT:
                scores[place] = scores[start + draft]
            place += 1
    if a.softcap:
        _cap(scores, cells, a.scale, a.softcap)
    scale = a.softcap if a.softcap else a.scale
    _softmax(scores, cells, first - origin, min(end - origin, SPLIT), scale, tail)
    for draft in range(drafts - 1, -1, -1):
        if path >> draft & 1:
            place -= 1
            if 0 <= place < SPLIT:
                weight, scores[place] = scores[place], 0
                scores[start + draft] = weight


@helper
def _reach(a: Attend, number: int, origin: int) -> int:
    """The cells from `origin` on that hold what the row sees of that span."""
    end = row(a.rows.kv_lens, number)[0] - origin
    if end > 0 and is_displaced(path_of(a.rows.paths, number)):
        return min(row(a.rows.cells, number)[0] + 1 - origin, SCORES if end < SCORES else SPLIT)
    return min(end, SPLIT)


def _span_reader(key_bits: int, value_bits: int) -> Any:
    score, weigh = accumulator(key_bits, of_keys=True), accumulator(value_bits, of_keys=False)

    @helper
    def read(
        a: Attend, first_row: int, query: int, count: int, head: int, span: int, work: Pointer
    ) -> Pointer:
        """One span's partials for `count` queries of a sequence, numbered by row and within the group."""
        width, size, values_start = a.pages.head_dim, _partial_size(a), a.pages.values_start
        group = a.queries.width // width // a.pages.heads
        scores, partials = work, advance(work, QUERIES * SCORES)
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
                cells, kv_len = max(cells, _reach(a, number, origin)), max(kv_len, end)
                first_page = min(first_page, max(first - origin, 0) // PAGE)

        table = advance(row(a.rows.table, row(a.rows.slots, first_row)[0]), origin // PAGE)
        pages = -(-cells // PAGE)
        for page in range(first_page, pages):
            keys = keys_at(a.pages, table, page, head)
            if page + 1 < pages:
                upcoming = keys_at(a.pages, table, page + 1, head)
            else:
                upcoming = advance(keys_at(a.pages, table, first_page, head), values_start)
            score(advance(scores, page * PAGE), SCORES, queries, width, count, keys, width, upcoming)
        for q in range(count):
            tail = advance(partials, (q + 1) * size - 2 * LANES)
            _weights(a, first_row + (query + q) // group, advance(scores, q * SCORES), origin, cells, tail)
        for page in range(first_page, pages):
            values = advance(keys_at(a.pages, table, page, head), values_start)
            if page + 1 < pages:
                upcoming = advance(keys_at(a.pages, table, page + 1, head), values_start)
            elif origin + SPLIT < kv_len:
                upcoming = keys_at(a.pages, table, SPLIT // PAGE, head)
            else:
                upcoming = keys_at(a.pages, advance(table, -(origin // PAGE)), 0, head + 1)
            weights, depth = advance(scores, page * PAGE), min(PAGE, cells - page * PAGE)
            for strip in range(a.pages.strips):
                out, at = advance(partials, strip * STRIP), strip * a.pages.strip_stride
                weigh(out, size, weights, SCORES, count, advance(values, at), depth, advance(upcoming, at))
        return partials

    return read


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


def attend(bits: str) -> Callable[[], Any]:
    """`bits` are the keys' and the values', as in `8_4`."""
    read_span = _span_reader(*map(int, bits.split("_")))

    @kernel(Attend, _tasks)
    def run(a: Attend, task: int, scratch: Pointer) -> None:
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
                    partials = read_span(a, first, query, count, head, span, scratch)
                    for q in range(count):
                        number, member = first + (query + q) // group, (query + q) % group
                        into = advance(
                            a.partials, ((number * shares + share) * heads + head * group + member) * size
                        )
                        if span == start + share:
                            _clear(into, size)
                        _fold(into, advance(partials, q * size), size)
            first = end

    return run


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
