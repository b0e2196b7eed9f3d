"""DeepSeek-V4's stateful ops. `calls.Recent` and `calls.PooledPages` give the layouts.

All heads share each cached row, so a vector's lanes are 16 heads, and a cached value is broadcast to them.
A task has one query row, and goes through what that row sees in order, `CELLS` cached rows at a time.
"""

from numba import types

from forerun.backends.cpu.calls import Map
from forerun.backends.cpu.kernels import ir
from forerun.backends.cpu.kernels.ir import F32, FLOATS, Value
from forerun.backends.cpu.kernels.language import Pointer, generated, helper, kernel
from forerun.backends.cpu.kernels.target import ISA
from forerun.backends.cpu.kernels.vectors import (
    advance,
    as_floats,
    as_halves,
    as_ints,
    count_from,
    exp,
    fma,
    index,
    load,
    load_halves,
    load_up_to,
    maximum,
    row,
    spread,
    store,
    store_halves,
    total,
    where,
    where_ints,
)
from forerun.backends.cpu.latent.calls import (
    CELLS,
    Choose,
    LatentAttend,
    Pool,
    PooledPages,
    Recent,
    Score,
    StorePooled,
)
from forerun.backends.cpu.layout import LANES
from forerun.backends.cpu.memory import LINE
from forerun.contracts.batch import PAGE, Run

FIRST, ROWS, SURE, SOURCE, TARGET = map(Run._fields.index, ("first", "rows", "sure", "source", "target"))
HIDDEN = -1e30
SCORED = 256
"""Keys in one task of the indexer."""


@helper
def _recent(r: Recent, number: int, age: int) -> Pointer:
    """What was fed `age` tokens before row `number`: another row of this step, or else one in the ring."""
    run = row(r.runs, row(r.slots, number)[0])
    if number - age >= run[FIRST]:
        return row(r.latest, number - age)
    place = (row(r.cells, number)[0] - age) % r.ring.size
    return advance(r.ring.states, run[SOURCE] * r.ring.state_stride + place * r.ring.row_stride)


@kernel(Recent)
def remember(r: Recent, task: int, _scratch: Pointer) -> None:
    """One sequence's rows go into its ring. Drafts take only the slack, so rejecting them loses nothing."""
    run, ring = row(r.runs, task), r.ring
    target = advance(ring.states, run[TARGET] * ring.state_stride)
    if run[SOURCE] >= 0 and run[SOURCE] != run[TARGET]:
        for i in range(0, ring.size * ring.row_stride, LANES):
            store(target, i, load(ring.states, run[SOURCE] * ring.state_stride + i))
    end = run[FIRST] + min(run[ROWS], run[SURE] + ring.size - ring.span)
    for number in range(max(run[FIRST], end - ring.size), end):
        place = row(r.cells, number)[0] % ring.size * ring.row_stride
        for i in range(0, ring.row_stride, LANES):
            store(target, place + i, load(row(r.latest, number), i))


@helper
def _narrow(out: Pointer, x: Pointer, width: int) -> None:
    for i in range(0, width, LANES):
        store_halves(out, i, load_up_to(x, i, width, 0.0))


@kernel(Map)
def narrow(a: Map, task: int, _scratch: Pointer) -> None:
    """To F16, two values a word, so that a row is the same whether it is read from here or from a ring."""
    _narrow(as_halves(row(a.out, task)), row(a.x, task), a.x.width)


@helper
def _pooled_input(a: Pool, number: int, age: int) -> Pointer:
    """With two groups in the ring's span, the newer one gives the second half of its values."""
    newer = age < a.ratio < a.recent.ring.span
    return advance(as_floats(_recent(a.recent, number, age)), a.out.width if newer else 0)


@kernel(Pool)
def pool(a: Pool, task: int, _scratch: Pointer) -> None:
    out, fed, scores = row(a.out, task), row(a.recent.cells, task)[0] + 1, a.recent.latest.width // 2
    count = 0 if fed % a.ratio else min(fed, a.recent.ring.span)
    for i in range(0, a.out.width, LANES):
        highest, weight, summed = spread(HIDDEN), spread(0), spread(0)
        for age in range(count):
            highest = maximum(load(_pooled_input(a, task, age), scores + i), highest)
        for age in range(count):
            inputs = _pooled_input(a, task, age)
            share = exp(load(inputs, scores + i) - highest)
            weight, summed = weight + share, fma(load(inputs, i), share, summed)
        store(out, i, summed / maximum(weight, 1))


@helper
def _pooled(pages: PooledPages, table: Pointer, group: int) -> Pointer:
    last = (group + 1) * pages.ratio - 1
    place = last % PAGE // pages.ratio
    return advance(pages.data, table[last // PAGE] * pages.page_stride + place * pages.row_stride)


@kernel(StorePooled)
def store_pooled(a: StorePooled, task: int, _scratch: Pointer) -> None:
    cell, table = row(a.rows.cells, task)[0], row(a.rows.table, row(a.rows.slots, task)[0])
    if (cell + 1) % a.pages.ratio == 0:
        _narrow(_pooled(a.pages, table, cell // a.pages.ratio), row(a.x, task), a.x.width)


@helper
def _heads_to_lanes(out: Pointer, heads: Pointer, count: int, width: int) -> None:
    """`[count, width]` to `[width, 16]`. Spare lanes get zeros."""
    for head in range(LANES):
        for i in range(width):
            out[i * LANES + head] = heads[head * width + i] if head < count else 0


@helper
def _widen(keys: Pointer, cell: int, source: Pointer, width: int) -> None:
    """Into `[CELLS, width]`, in order: each row overwrites what the last one spilled."""
    for i in range(0, width, LANES):
        store(keys, cell * width + i, load_halves(source, i))


@generated(types.void, None, None, None, index)
def _dots(out: Value, queries: Value, keys: Value, width: Value) -> None:
    """`out[CELLS, 16] = keys[CELLS, width] @ queries[width, 16]`"""
    together = ISA.together[0]
    for first in range(0, CELLS, together):
        sums = {cell: ir.Variable(ir.like(0, FLOATS)) for cell in range(first, first + together)}
        with ir.repeat(width) as i:
            query = ir.load(FLOATS, queries, i * LINE)
            for cell, partial in sums.items():
                partial.value = ir.fma(query, ir.load(F32, keys, (width * cell + i) * 4), partial.value)
        for cell, partial in sums.items():
            ir.store(partial.value, out, cell * LINE)


@generated(types.void, None, None, None, None, index)
def _weigh(out: Value, kept: Value, weights: Value, keys: Value, width: Value) -> None:
    """`out[width, 16] = kept * out + keys[CELLS, width].T @ weights[CELLS, 16]`"""
    shares = [ir.load(FLOATS, weights, cell * LINE) for cell in range(CELLS)]
    with ir.repeat(width) as i:
        summed = ir.load(FLOATS, out, i * LINE) * kept
        for cell, share in enumerate(shares):
            summed = ir.fma(share, ir.load(F32, keys, (width * cell + i) * 4), summed)
        ir.store(summed, out, i * LINE)


@helper
def _head_blocks(a: LatentAttend) -> int:
    return -(-a.sinks.width // LANES)


@helper
def _attention_tasks(a: LatentAttend) -> int:
    return a.out.length[0] * _head_blocks(a)


@kernel(LatentAttend, _attention_tasks)
def attend(a: LatentAttend, task: int, scores: Pointer) -> None:
    """Sixteen heads of one row, with a running softmax that starts from the sink."""
    number, head = task // _head_blocks(a), task % _head_blocks(a) * LANES
    heads, width = min(LANES, a.sinks.width - head), a.queries.width // a.sinks.width
    queries, sums = advance(scores, CELLS * LANES), advance(scores, (CELLS + width) * LANES)
    keys, table = advance(sums, width * LANES), row(a.rows.table, row(a.rows.slots, number)[0])
    _heads_to_lanes(queries, advance(row(a.queries, number), head * width), heads, width)
    for i in range(width):
        store(sums, i * LANES, spread(0))

    near = min(a.recent.ring.span, row(a.rows.cells, number)[0] + 1)
    groups = row(a.rows.kv_lens, number)[0] // a.pages.ratio if a.pages.row_stride else 0
    oldest = max(0, groups - a.pages.reach) if a.pages.reach else 0
    seen = near + (min(groups, a.chosen.width) if a.chosen.width else groups - oldest)
    highest, weight = load_up_to(a.sinks.data, head, a.sinks.width, 0.0), spread(1)
    for start in range(0, seen, CELLS):
        for cell in range(CELLS):
            place = min(start + cell, seen - 1)  # the last is repeated, and will weigh nothing
            if place < near:
                source = as_halves(_recent(a.recent, number, near - 1 - place))
            else:
                group = row(a.chosen, number)[place - near] if a.chosen.width else oldest + place - near
                source = _pooled(a.pages, table, group)
            _widen(keys, cell, source, width)
        _dots(scores, queries, keys, width)
        before = highest
        for cell in range(CELLS):
            highest = maximum(load(scores, cell * LANES) * a.scale, highest)
        kept = exp(before - highest)
        weight = weight * kept
        for cell in range(CELLS):
            share = exp(load(scores, cell * LANES) * a.scale - highest) if start + cell < seen else spread(0)
            store(scores, cell * LANES, share)
            weight += share
        _weigh(sums, kept, scores, keys, width)

    out = advance(row(a.out, number), head * width)
    for i in range(width):
        store(sums, i * LANES, load(sums, i * LANES) / weight)
    for lane in range(heads):
        for i in range(width):
            out[lane * width + i] = sums[i * LANES + lane]


@helper
def _score_spans(a: Score) -> int:
    kv_len = 0
    for number in range(a.scores.length[0]):
        kv_len = max(kv_len, row(a.rows.kv_lens, number)[0])
    return -(-(kv_len // a.pages.ratio) // SCORED)


@helper
def _score_tasks(a: Score) -> int:
    return a.scores.length[0] * _score_spans(a)


@kernel(Score, _score_tasks)
def score(a: Score, task: int, dots: Pointer) -> None:
    """A span of one row's keys. A row that keeps all of its keys needs no scores."""
    number, first = task % a.scores.length[0], task // a.scores.length[0] * SCORED
    groups, heads = row(a.rows.kv_lens, number)[0] // a.pages.ratio, a.weights.width
    if groups <= max(a.kept, first):
        return
    width, table = a.queries.width // heads, row(a.rows.table, row(a.rows.slots, number)[0])
    sums, keys = advance(dots, CELLS * LANES), advance(dots, 2 * CELLS * LANES)
    queries, end = advance(keys, (CELLS * width // LANES + 2) * LANES), min(first + SCORED, groups)
    for head in range(0, heads, LANES):
        at = head * width
        _heads_to_lanes(advance(queries, at), advance(row(a.queries, number), at), heads - head, width)
    for start in range(first, end, CELLS):
        for cell in range(CELLS):
            _widen(keys, cell, _pooled(a.pages, table, min(start + cell, end - 1)), width)
            store(sums, cell * LANES, spread(0))
        for head in range(0, heads, LANES):
            _dots(dots, advance(queries, head * width), keys, width)
            weights = load_up_to(row(a.weights, number), head, heads, 0.0)
            for i in range(0, CELLS * LANES, LANES):
                store(sums, i, fma(maximum(load(dots, i), 0), weights, load(sums, i)))
        for cell in range(min(CELLS, end - start)):
            row(a.scores, number)[start + cell] = total(load(sums, cell * LANES))


@helper
def _at_least(keys: Pointer, count: int, bound: int) -> int:

    found = spread(0)
    for i in range(0, count, LANES):
        found += where((load(keys, i) >= bound) & (count_from(i) < count), 1, 0)
    return int(total(found))


@kernel(Choose)
def choose(a: Choose, task: int, _scratch: Pointer) -> None:
    """Turn the scores into integers of the same order, and find the lowest that is kept by bisection."""
    out, scores, kept = row(a.out, task), row(a.scores, task), a.out.width
    groups, keys = row(a.kv_lens, task)[0] // a.ratio, as_ints(scores)
    if groups <= kept:
        for place in range(kept):
            out[place] = place if place < groups else -1
        return
    for i in range(0, groups, LANES):
        store(scores, i, maximum(load(scores, i), HIDDEN))
        bits = load(keys, i)
        store(keys, i, where_ints(bits < 0, bits ^ 0x7FFFFFFF, bits))
    lowest, beyond = -(1 << 31), (1 << 31) - 1
    while beyond - lowest > 1:
        middle = (lowest + beyond) // 2
        if _at_least(keys, groups, middle) >= kept:
            lowest = middle
        else:
            beyond = middle
    ties, place = kept - _at_least(keys, groups, beyond), 0
    for group in range(groups):
        if keys[group] > lowest or (keys[group] == lowest and ties > 0):
            out[place] = group
            place, ties = place + 1, ties - (keys[group] == lowest)
