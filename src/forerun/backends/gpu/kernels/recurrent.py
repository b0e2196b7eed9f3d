"""DeltaNet's delta rule. `contracts.batch.Run` says how states and logs are used.

A program owns some columns of every state and log, so it may overwrite what it has read.

The drafts of a tree are taken in the order of a *walk*, which needs only one spare matrix. It goes down the
deepest path, and saves the matrix at each draft there. Every other leaf is reached from the matrix that was
saved where its path branches off. So a draft off the deepest path is computed once for each leaf below it.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from forerun.backends.gpu.kernels.common import Fixed, Pointer, Read, Tile, await_inputs, field
from forerun.backends.gpu.kernels.convolution import LOG, NOTHING, ROW, STATE, Memory
from forerun.backends.gpu.kernels.plans import begin_plan, end_plan, planned
from forerun.backends.gpu.kernels.rowwise import RUN_FIELDS
from forerun.backends.gpu.kernels.trees import depth_of, draft_at, is_displaced, paths_of
from forerun.contracts.batch import TREE_DRAFTS

STRIP = tl.constexpr(8)
"""The value columns of one delta-rule program."""

KEY_RUN = tl.constexpr(16)
"""A strip is stored as `[key_dim / KEY_RUN, STRIP, KEY_RUN]`. That gives a column to just four threads, so
a sum over the keys stays almost wholly in registers."""

DRAFTS = tl.constexpr(TREE_DRAFTS + 1)
RESTORE, SAVE = tl.constexpr(DRAFTS.value), tl.constexpr(2 * DRAFTS.value)
"""A step of a walk is a draft's number, plus these for what is done before it and after it."""

WALK = tl.constexpr(DRAFTS.value**2 // 4)
"""Room for the longest walk, and its length."""

PLANNED_ROWS = tl.constexpr(128)


class Plan(NamedTuple):
    """What all layers with the same runs share."""

    sources: Pointer
    """For each row, as `Convolved` has them."""
    carried: Pointer
    """The same for each run, as for a row after its sure ones."""
    entries: Pointer
    """`[rows]`: `log * depth + entry` for a draft that its log has room for, else -1."""
    targets: Pointer
    """`[runs]`"""
    walks: Pointer
    """`[runs, WALK]`: the number of steps, which is 0 for a chain, and the steps."""


class Inputs(NamedTuple):
    """A `batch.Delta`. Triton's tuples have a field of their own by the name of `values`."""

    queries: Read
    keys: Read
    written: Read
    decays: Read
    strengths: Read


class Matrices(NamedTuple):
    """A journal's entry is a row's updates, then its keys, then its decays. A checkpoint is a whole state.

    The kernel writes only the updates. Strips share the rest, so the next launch writes that.
    """

    memory: Memory
    journal: Fixed
    key_heads: Fixed
    value_heads: Fixed
    key_dim: Fixed
    padded_key_dim: Fixed
    value_dim: Fixed
    tiled: Fixed


@triton.jit
def _run(runs: Pointer, number: Tile) -> tuple[Tile, ...]:
    at = runs + number * RUN_FIELDS
    source, target, log = (
        tl.load(at + 3).to(tl.int64),
        tl.load(at + 4).to(tl.int64),
        tl.load(at + 5).to(tl.int64),
    )
    return tl.load(at), tl.load(at + 1), tl.load(at + 2), source, target, log, tl.load(at + 6)


@triton.jit
def _source(run: tl.tuple, rows: Tile, PAST: tl.constexpr, DEPTH: tl.constexpr) -> Tile:
    """Before a run's first row come the kept drafts, and before them the state's lines."""
    first, _, _, source, _, log, kept = run
    old = tl.where(source >= 0, 4 * ((source + 1) * PAST + kept + rows) + STATE, NOTHING)
    earlier = tl.where(kept + rows >= 0, 4 * (log * DEPTH + kept + rows) + LOG, old)
    return tl.where(rows >= 0, 4 * (first + rows) + ROW, earlier).to(tl.int32)


@triton.jit
def _plan_walk(walk: Pointer, paths: Tile) -> None:
    """A *leg* is one draft of the deepest path, or all that is off that path on the way to a leaf."""
    drafts = tl.arange(0, DRAFTS)
    deepest = tl.max(depth_of(paths) * DRAFTS + drafts) % DRAFTS
    main = tl.sum(tl.where(drafts == deepest, paths, 0))
    on_main = main >> drafts & 1 != 0
    is_leaf = tl.sum(paths[None, :] >> drafts[:, None] & 1, 1) == 1
    legs = tl.where(on_main, 1 << drafts, tl.where(is_leaf, paths & ~main, 0))
    ranks, sizes = depth_of(paths & main) * DRAFTS + tl.where(on_main, 0, 1 + drafts), depth_of(legs)
    starts = tl.sum(tl.where(ranks[None, :] < ranks[:, None], sizes[None, :], 0), 1)
    levels = drafts[None, :]
    steps = draft_at(legs[:, None], levels) + tl.where(levels == 0, RESTORE, 0)
    steps += tl.where(on_main, SAVE, 0)[:, None]
    tl.store(walk + 1 + starts[:, None] + levels, steps, levels < sizes[:, None])
    tl.store(walk, tl.sum(sizes) * tl.max(is_displaced(paths).to(tl.int32)))


@triton.jit
def plan_runs(
    plan: Plan,
    runs: Pointer,
    paths: Pointer,
    length: Pointer,
    PAST: tl.constexpr,
    DEPTH: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """The grid is (runs, 2): one program plans the walk, and the other the rest. `paths` may be None."""
    begin_plan(CHAINED)
    number = tl.program_id(0)
    if number < tl.load(length):
        run = _run(runs, number)
        first, count, sure, _, target, log, _ = run
        if tl.program_id(1) == 0:
            tl.store(plan.targets + number, target)
            for tap in tl.static_range(PAST):
                tl.store(plan.carried + number * PAST + tap, _source(run, sure - PAST + tap, PAST, DEPTH))
            for start in range(0, count, PLANNED_ROWS):
                rows = start + tl.arange(0, PLANNED_ROWS)
                real, logged = rows < count, (rows >= sure) & (rows < sure + DEPTH)
                tl.store(plan.entries + first + rows, tl.where(logged, log * DEPTH + rows - sure, -1), real)
                path = paths_of(paths, first + rows, real)
                for tap in tl.static_range(PAST):
                    earlier = rows - PAST + tap
                    if paths is not None:
                        level = depth_of(path) - 1 - PAST + tap
                        ancestor = sure + tl.where(level < 0, level, draft_at(path, level))
                        earlier = tl.where(path == 0, earlier, ancestor)
                    at = plan.sources + (first + rows) * PAST + tap
                    tl.store(at, _source(run, earlier, PAST, DEPTH), real)
        elif paths is not None:
            drafts = sure + tl.arange(0, DRAFTS)
            _plan_walk(plan.walks + number * WALK, tl.load(paths + first + drafts, drafts < count, 0))
    end_plan(CHAINED)


@triton.jit
def _updated(matrix: Tile, decay: Tile, key: Tile, update: Tile) -> Tile:
    return tl.fma(
        tl.broadcast_to(key, matrix.shape),
        tl.broadcast_to(update, matrix.shape),
        decay * matrix,
    )


@triton.jit
def _halves(x: Tile) -> tl.tuple:
    """Of its key runs. They lie in one thread, so this only renames registers."""
    return tl.split(tl.permute(tl.reshape(x, (x.shape[0], 2, x.shape[1] // 2, x.shape[2])), (0, 2, 3, 1)))


@triton.jit
def _accumulated(vector: Tile, matrix: Tile, sums: Tile) -> Tile:
    if matrix.shape[1] == 1:
        total = tl.fma(vector, matrix, sums)
    else:
        first, second = _halves(vector)
        upper, lower = _halves(matrix)
        total = _accumulated(second, lower, _accumulated(first, upper, sums))
    return total


@triton.jit
def _applied(vector: Tile, matrix: Tile) -> Tile:
    sums = tl.zeros((matrix.shape[0], 1, matrix.shape[2]), tl.float32)
    return tl.sum(_accumulated(tl.broadcast_to(vector, matrix.shape), matrix, sums), 2, keep_dims=True)


@triton.jit
def _take_row(
    inputs: Inputs,
    out: Read,
    layer: Matrices,
    strip: tl.tuple,
    matrix: Tile,
    log: Pointer,
    row: Tile,
    draft: Tile,
    real: Tile,
) -> Tile:
    """The matrix after this row. If it is `real`, its result is stored, and logged if it is a draft."""
    head, cells, keys, is_key, columns, is_column = strip
    query = tl.load(inputs.queries.at + row * inputs.queries.stride + keys, is_key, 0)
    key = tl.load(inputs.keys.at + row * inputs.keys.stride + keys, is_key, 0)
    value = tl.load(inputs.written.at + row * inputs.written.stride + columns, is_column, 0)
    decay, strength = field(inputs.decays, row, head), field(inputs.strengths, row, head)
    update = strength * (value - decay * _applied(key, matrix))
    matrix = _updated(matrix, decay, key, update)
    tl.store(out.at + row * out.stride + columns, _applied(query, matrix), is_column & real)
    logged = (draft >= 0) & (draft < layer.memory.depth) & real
    if layer.journal:
        tl.store(log + draft * layer.memory.entry + columns, update, is_column & logged)
    elif logged:
        tl.store(log + draft * layer.memory.entry + cells, matrix)
    return matrix


@triton.jit
def delta_rule(
    inputs: Inputs,
    out: Read,
    layer: Matrices,
    walks: Pointer,
    runs: Pointer,
    length: Pointer,
    WALKS: tl.constexpr,
    STAGES: tl.constexpr,
    UNROLL: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """The grid is (strips of all value heads, programs that share the runs). A program is one warp.

    Its tile is `[STRIP, key runs, KEY_RUN]`. Without `WALKS`, every run is a chain. Runs, states and logs
    are older than the plan, so they too are read before the wait.
    """
    STRIPS: tl.constexpr = (layer.value_dim + STRIP - 1) // STRIP
    KEYS_AT: tl.constexpr = (layer.value_heads * layer.value_dim + 15) // 16 * 16
    DECAYS_AT: tl.constexpr = KEYS_AT + layer.key_heads * layer.key_dim
    head = tl.program_id(0) // STRIPS
    key_head = head % layer.key_heads if layer.tiled else head // (layer.value_heads // layer.key_heads)
    strip, run = tl.arange(0, STRIP)[:, None, None], tl.arange(0, KEY_RUN)[None, None, :]
    key_runs = tl.arange(0, layer.padded_key_dim // KEY_RUN)[None, :, None] * KEY_RUN
    cells = tl.program_id(0) * (layer.padded_key_dim * STRIP) + key_runs * STRIP + strip * KEY_RUN + run
    keys, is_key = key_head * layer.key_dim + key_runs + run, key_runs + run < layer.key_dim
    within = tl.program_id(0) % STRIPS * STRIP + strip
    columns, is_column = head * layer.value_dim + within, within < layer.value_dim
    own = head, cells, keys, is_key, columns, is_column
    for number in range(tl.program_id(1), tl.load(length), tl.num_programs(1)):
        first, rows, sure, source, target, log_number, kept = _run(runs, number)
        steps = planned(walks + number * WALK) if WALKS else 0
        log = layer.memory.logs + log_number * layer.memory.log_stride
        matrix = tl.load(layer.memory.states + source * layer.memory.state_stride + cells, source >= 0, 0)
        if layer.journal:
            for index in tl.range(kept, num_stages=STAGES):
                entry = log + index * layer.memory.entry
                key, update = (
                    tl.load(entry + KEYS_AT + keys, is_key, 0),
                    tl.load(entry + columns, is_column, 0),
                )
                matrix = _updated(matrix, tl.load(entry + DECAYS_AT + head), key, update)
        elif kept > 0:
            matrix = tl.load(log + (kept - 1) * layer.memory.entry + cells).to(tl.float32)
        tl.debug_barrier()
        await_inputs(CHAINED)
        state = layer.memory.states + target * layer.memory.state_stride + cells
        if sure == 0:
            tl.store(state, matrix)
        if not WALKS or steps == 0:
            # Triton's own unrolling would take the last rows in a second loop, which sums in another order.
            for start in tl.range(0, rows, UNROLL, num_stages=STAGES):
                for offset in tl.static_range(UNROLL):
                    index, real = start + offset, offset == 0 or start + offset < rows
                    row = first + tl.where(real, index, start)
                    matrix = _take_row(inputs, out, layer, own, matrix, log, row, index - sure, real)
                    if index == sure - 1:
                        tl.store(state, matrix)
        else:
            saved = matrix
            for index in tl.range(-sure, steps, num_stages=STAGES):  # the sure rows, and then the walk
                step = tl.where(index < 0, SAVE, tl.load(walks + number * WALK + 1 + tl.maximum(index, 0)))
                draft = tl.where(index < 0, index, step & DRAFTS - 1)
                if step & RESTORE != 0:
                    matrix = saved
                matrix = _take_row(inputs, out, layer, own, matrix, log, first + sure + draft, draft, True)
                if step & SAVE != 0:
                    saved = matrix
                if index == -1:
                    tl.store(state, matrix)
    await_inputs(CHAINED)
