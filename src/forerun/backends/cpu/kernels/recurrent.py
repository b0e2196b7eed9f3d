"""Gated DeltaNet's two stateful ops. A task takes one sequence's rows in order, as its `Run` says.

    convolution  state  [taps - 1, columns]: the latest inputs, oldest first
                 log    [depth, columns]: the drafts' inputs
    delta rule   state  [value heads, strips, key_dim, 64]: a matrix's columns never mix, so it goes by strips
                 log    [value heads, strips, depth, entry]

A checkpoint entry is the strip, in F32 or F16. A journal entry is the update's 64 changes, its decay and its
key. Folding one in calls the same `_update` as decoding does, which is why a rollback is exact.
"""

from numba import types

from forerun.backends.cpu.calls import CHANNELS, LOG_ENTRIES, STRIP, Convolve, DeltaRule, KeepEntries
from forerun.backends.cpu.kernels import ir
from forerun.backends.cpu.kernels.ir import F32, FLOATS, Value
from forerun.backends.cpu.kernels.language import Pointer, generated, helper, kernel
from forerun.backends.cpu.kernels.trees import (
    SHARES,
    kept_path,
    last_draft,
    move_tasks,
    path_of,
    previous_draft,
)
from forerun.backends.cpu.kernels.vectors import (
    advance,
    as_halves,
    exp,
    fma,
    index,
    load,
    load_halves,
    row,
    spread,
    store,
    store_halves,
)
from forerun.backends.cpu.layout import LANES
from forerun.backends.cpu.memory import LINE
from forerun.contracts.batch import TREE_DRAFTS, Run

JOURNAL, F32_CHECKPOINTS, F16_CHECKPOINTS = map(LOG_ENTRIES.index, ("journal", "f32", "f16"))
VECTORS = STRIP // LANES
PREFETCH_BYTES = 4096


@helper
def _run(runs: Pointer, number: int) -> Run:
    r = row(runs, number)
    return Run(r[0], r[1], r[2], r[3], r[4], r[5], r[6])


@helper
def _copy(target: Pointer, source: Pointer, count: int) -> None:
    for i in range(0, count, LANES):
        store(target, i, load(source, i))


@helper
def _clear(target: Pointer, count: int) -> None:
    for i in range(0, count, LANES):
        store(target, i, spread(0))


@helper
def _column_blocks(a: Convolve) -> int:
    return -(-a.x.width // CHANNELS)


@helper
def _convolution_tasks(a: Convolve) -> int:
    return a.runs.length[0] * _column_blocks(a)


@helper
def _input(a: Convolve, run: Run, start: int, earlier: Pointer, number: int) -> Pointer:
    """The task's columns of the run's row `number`. Negative numbers reach into `earlier`."""
    if number < 0:
        return advance(earlier, (a.weights.length[0] - 1 + number) * CHANNELS)
    return advance(row(a.x, run.first + number), start)


@helper
def _ancestor(run: Run, number: int, path: int, steps: int) -> int:
    """The row that many positions before the run's row `number`, which has this path."""
    while path and steps and number >= run.sure:
        number, steps = run.sure + previous_draft(path, number - run.sure), steps - 1
    return number - steps


@kernel(Convolve, _convolution_tasks)
def convolve(a: Convolve, task: int, earlier: Pointer) -> None:
    """The scratch holds the `[taps - 1, CHANNELS]` inputs before the run."""
    run, start = _run(a.runs, task // _column_blocks(a)), task % _column_blocks(a) * CHANNELS
    memory, past, count = a.memory, a.weights.length[0] - 1, min(CHANNELS, a.x.width - start)
    source = advance(memory.states, run.source * memory.state_stride + start)
    target = advance(memory.states, run.target * memory.state_stride + start)
    log = advance(memory.logs, run.log * memory.log_stride + start)
    for age in range(past):
        into, place = advance(earlier, age * CHANNELS), run.kept + age
        if place >= past:
            _copy(into, advance(log, (place - past) * memory.entry), count)
        elif run.source >= 0:
            _copy(into, advance(source, place * memory.entry), count)
        else:
            _clear(into, count)

    for number in range(run.rows):
        out = advance(row(a.out, run.first + number), start)
        path = path_of(a.paths, run.first + number)
        _clear(out, count)
        for tap in range(past + 1):
            ancestor = _ancestor(run, number, path, past - tap)
            x, weights = _input(a, run, start, earlier, ancestor), row(a.weights, tap)
            for i in range(0, count, LANES):
                store(out, i, fma(load(x, i), load(weights, start + i), load(out, i)))
        for i in range(0, count, LANES):
            store(out, i, load(out, i) / (1 + exp(0 - load(out, i))))

    for age in range(past):
        _copy(
            advance(target, age * memory.entry), _input(a, run, start, earlier, run.sure - past + age), count
        )
    for draft in range(min(run.rows - run.sure, memory.depth)):
        _copy(advance(log, draft * memory.entry), _input(a, run, start, earlier, run.sure + draft), count)


def _line(strip: Value, number: Value, vector: int) -> Value:
    return ir.at(strip, number * (4 * STRIP) + vector * LINE)


@generated(types.void, None, None, None, index)
def _recall(out: Value, strip: Value, key: Value, key_dim: Value) -> None:
    """`out[64] = key @ strip`"""
    sums = [ir.Variable(ir.like(0, FLOATS)) for _ in range(VECTORS)]
    with ir.repeat(key_dim) as i:
        for v, total in enumerate(sums):
            ir.prefetch(_line(strip, i, v), PREFETCH_BYTES)
            total.value = ir.fma(ir.load(FLOATS, _line(strip, i, v)), ir.load(F32, key, i * 4), total.value)
    for v, total in enumerate(sums):
        ir.store(total.value, out, v * LINE)


@generated(types.void, None, None, types.float32, None, None, index, None, None)
def _update(
    new: Value, old: Value, decay: Value, key: Value, changes: Value, key_dim: Value, query: Value, out: Value
) -> None:
    """`new = decay * old + outer(key, changes)`, and `out[64] = query @ new`. `out` may be `changes`."""
    sums = [ir.Variable(ir.like(0, FLOATS)) for _ in range(VECTORS)]
    vectors = [ir.load(FLOATS, changes, v * LINE) for v in range(VECTORS)]
    with ir.repeat(key_dim) as i:
        k, q = ir.load(F32, key, i * 4), ir.load(F32, query, i * 4)
        for v, (change, total) in enumerate(zip(vectors, sums, strict=True)):
            ir.prefetch(_line(old, i, v), PREFETCH_BYTES)
            value = ir.fma(change, k, ir.load(FLOATS, _line(old, i, v)) * decay)
            ir.store(value, _line(new, i, v))
            total.value = ir.fma(value, q, total.value)
    for v, total in enumerate(sums):
        ir.store(total.value, out, v * LINE)


@helper
def _resume(
    a: DeltaRule, run: Run, source: Pointer, target: Pointer, log: Pointer, spare: Pointer
) -> Pointer:
    """Where the strip stands after the kept rows."""
    size, last = a.key_dim * STRIP, advance(log, (run.kept - 1) * a.memory.entry)
    if run.kept and a.entries == F32_CHECKPOINTS:
        return last
    if run.kept and a.entries == F16_CHECKPOINTS:
        for i in range(0, size, LANES):
            store(target, i, load_halves(as_halves(last), i))
        return target
    if run.source < 0:
        _clear(target, size)
        source = target
    for number in range(run.kept):
        entry = advance(log, number * a.memory.entry)
        key = advance(entry, STRIP + 1)
        _update(target, source, entry[STRIP], key, entry, a.key_dim, key, spare)
        source = target
    return source


@helper
def _forks(a: DeltaRule, run: Run) -> int:
    """A bit for each draft that has another child than the next row."""
    forks = 0
    for number in range(run.sure, run.rows):
        parent = _ancestor(run, number, path_of(a.paths, run.first + number), 1)
        if run.sure <= parent < number - 1:
            forks |= 1 << parent - run.sure
    return forks


@helper
def _room_for(a: DeltaRule, draft: int, forks: int, log: Pointer, trial: Pointer) -> Pointer:
    """Where the strip is after this draft. A fork's must last, so it has its own place."""
    if draft < a.memory.depth and a.entries == F32_CHECKPOINTS:
        return advance(log, draft * a.memory.entry)
    is_fork = draft < TREE_DRAFTS and forks >> draft & 1
    return advance(trial, (1 + draft) * a.key_dim * STRIP) if is_fork else trial


@helper
def _strip(a: DeltaRule, run: Run, head: int, strip: int, scratch: Pointer) -> None:
    """The scratch holds a row's 64 changes or results, the strip as it goes through drafts, and forks."""
    memory, heads, size = a.memory, a.decays.width, a.key_dim * STRIP
    key_heads, place = a.keys.width // a.key_dim, head * -(-a.value_dim // STRIP) + strip
    key_start = (head % key_heads if a.tiled else head // (heads // key_heads)) * a.key_dim
    value_start, columns = head * a.value_dim + strip * STRIP, min(STRIP, a.value_dim - strip * STRIP)
    source = advance(memory.states, run.source * memory.state_stride + place * size)
    target = advance(memory.states, run.target * memory.state_stride + place * size)
    log = advance(memory.logs, run.log * memory.log_stride + place * memory.depth * memory.entry)
    changes, trial, forks = scratch, advance(scratch, STRIP), _forks(a, run)

    state = _resume(a, run, source, target, log, changes)
    if run.sure == 0:
        _copy(target, state, size)
        state = target
    for number in range(run.rows):
        at, draft = run.first + number, number - run.sure
        key, query = advance(row(a.keys, at), key_start), advance(row(a.queries, at), key_start)
        decay, strength, values = row(a.decays, at)[head], row(a.strengths, at)[head], row(a.values, at)
        parent = _ancestor(run, number, path_of(a.paths, at), 1)
        if parent != number - 1:
            state = target if parent < run.sure else _room_for(a, parent - run.sure, forks, log, trial)
        _recall(changes, state, key, a.key_dim)
        for i in range(columns):  # those beyond stay zero
            changes[i] = strength * (values[value_start + i] - decay * changes[i])

        logged, entry = 0 <= draft < memory.depth, advance(log, draft * memory.entry)
        new = target if draft < 0 else _room_for(a, draft, forks, log, trial)
        if logged and a.entries == JOURNAL:
            _copy(entry, changes, STRIP)
            entry[STRIP] = decay
            for i in range(a.key_dim):
                entry[STRIP + 1 + i] = key[i]
        _update(new, state, decay, key, changes, a.key_dim, query, changes)
        state = new
        if logged and a.entries == F16_CHECKPOINTS:
            for i in range(0, size, LANES):
                store_halves(as_halves(entry), i, load(state, i))
        out = advance(row(a.out, at), value_start)
        for i in range(columns):
            out[i] = changes[i]


@helper
def _delta_tasks(a: DeltaRule) -> int:
    return a.runs.length[0] * a.decays.width


@kernel(DeltaRule, _delta_tasks)
def delta_rule(a: DeltaRule, task: int, scratch: Pointer) -> None:
    """One value head of one sequence."""
    for strip in range(-(-a.value_dim // STRIP)):
        _strip(a, _run(a.runs, task // a.decays.width), task % a.decays.width, strip, scratch)


@kernel(KeepEntries, move_tasks)
def keep_entries(a: KeepEntries, task: int, _scratch: Pointer) -> None:
    slot, _, path = kept_path(a.kept, task)
    depth, size = a.memory.depth, a.memory.entry
    for strip in range(task % SHARES, a.strips if path else 0, SHARES):
        log = advance(a.memory.logs, _run(a.runs, slot).log * a.memory.log_stride + strip * depth * size)
        to = 0
        for draft in range(min(last_draft(path) + 1, depth)):
            if path >> draft & 1:
                if draft != to:
                    _copy(advance(log, to * size), advance(log, draft * size), size)
                to += 1
