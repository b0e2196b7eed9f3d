"""DeltaNet's causal convolution and delta rule. `contracts.batch.Run` says how states and logs are used.

A program owns some columns of every state and log, so it may overwrite what it has read.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from forerun.backends.gpu.kernels.common import Fixed, Pointer, Read, Tile, await_inputs, silu
from forerun.backends.gpu.kernels.rowwise import RUN_FIELDS, evaluate

STRIP = tl.constexpr(8)
"""The value columns of one delta-rule program."""

KEY_RUN = tl.constexpr(16)
"""A strip is stored as `[key_dim / KEY_RUN, STRIP, KEY_RUN]`. That gives a column to just four threads, so
a sum over the keys stays almost wholly in registers."""


class Memory(NamedTuple):
    """One part of a layer's storage. A log is `depth` entries."""

    states: Pointer
    state_stride: int
    logs: Pointer
    log_stride: int
    depth: Fixed
    entry: Fixed
    """The size of one."""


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
def _inputs(
    x: tl.tuple,
    state: Pointer,
    log: Pointer,
    started: Tile,
    first: Tile,
    kept: Tile,
    rows: Tile,
    columns: Tile,
    mask: Tile,
    WIDTH: tl.constexpr,
    PAST: tl.constexpr,
) -> Tile:
    """A run's rows. Those before its first are the kept drafts, and before them the state's."""
    new = evaluate(x, first + rows, columns, mask & (rows >= 0))
    logged = tl.load(log + (kept + rows) * WIDTH + columns, mask & (rows < 0) & (kept + rows >= 0), 0)
    old = tl.load(state + (PAST + kept + rows) * WIDTH + columns, mask & (kept + rows < 0) & started, 0)
    return tl.where(rows >= 0, new, tl.where(kept + rows >= 0, logged, old))


@triton.jit
def convolve(
    x: tl.tuple,
    weights: Read,
    out: Read,
    memory: Memory,
    runs: Pointer,
    length: Pointer,
    TAPS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """The grid is (tiles of `COLUMNS`, programs that share the runs). `ROWS` is at least `TAPS`."""
    WIDTH: tl.constexpr = memory.entry
    PAST: tl.constexpr = TAPS - 1
    lines = tl.arange(0, ROWS)[:, None]
    columns = tl.broadcast_to(tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :], (ROWS, COLUMNS))
    used, count = columns < WIDTH, tl.load(length)
    await_inputs(CHAINED)
    for number in range(tl.program_id(1), count, tl.num_programs(1)):
        first, rows, sure, source, target, log_number, kept = _run(runs, number)
        state, log = (
            memory.states + source * memory.state_stride,
            memory.logs + log_number * memory.log_stride,
        )
        carried = used & (lines < PAST)
        latest = _inputs(
            x, state, log, source >= 0, first, kept, sure - PAST + lines, columns, carried, WIDTH, PAST
        )
        for start in range(0, rows, ROWS):
            row = start + lines
            mask, sums = used & (row < rows), tl.zeros((ROWS, COLUMNS), tl.float32)
            for tap in tl.static_range(TAPS):
                inputs = _inputs(
                    x, state, log, source >= 0, first, kept, row - PAST + tap, columns, mask, WIDTH, PAST
                )
                sums += inputs * tl.load(weights.at + tap * weights.stride + columns, used, 0)
            tl.store(out.at + (first + row) * out.stride + columns, silu(sums), mask)
            tl.debug_barrier()
            draft = row - sure
            tl.store(log + draft * WIDTH + columns, inputs, mask & (draft >= 0) & (draft < memory.depth))
        tl.debug_barrier()
        tl.store(memory.states + target * memory.state_stride + lines * WIDTH + columns, latest, carried)


@triton.jit
def _updated(matrix: Tile, decay: Tile, key: Tile, update: Tile) -> Tile:
    return tl.fma(
        tl.broadcast_to(key, matrix.shape),
        tl.broadcast_to(update, matrix.shape),
        decay * matrix,
    )


@triton.jit
def _applied(vector: Tile, matrix: Tile) -> Tile:
    return tl.sum(tl.sum(vector * matrix, 1, keep_dims=True), 2, keep_dims=True)


@triton.jit
def delta_rule(
    q: Read,
    k: Read,
    v: Read,
    decays: Read,
    strengths: Read,
    out: Read,
    layer: Matrices,
    runs: Pointer,
    length: Pointer,
    STAGES: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """The grid is (strips of all value heads, programs that share the runs). A program is one warp.

    Its tile is `[STRIP, key runs, KEY_RUN]`.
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
    count = tl.load(length)
    await_inputs(CHAINED)
    for number in range(tl.program_id(1), count, tl.num_programs(1)):
        first, rows, sure, source, target, log_number, kept = _run(runs, number)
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
        state = layer.memory.states + target * layer.memory.state_stride + cells
        if sure == 0:
            tl.store(state, matrix)
        for index in tl.range(rows, num_stages=STAGES):
            row, draft = first + index, index - sure
            query = tl.load(q.at + row * q.stride + keys, is_key, 0)
            key = tl.load(k.at + row * k.stride + keys, is_key, 0)
            value = tl.load(v.at + row * v.stride + columns, is_column, 0)
            decay = tl.load(decays.at + row * decays.stride + head)
            strength = tl.load(strengths.at + row * strengths.stride + head)
            update = strength * (value - decay * _applied(key, matrix))
            matrix = _updated(matrix, decay, key, update)
            tl.store(out.at + row * out.stride + columns, _applied(query, matrix), is_column)
            logged = (draft >= 0) & (draft < layer.memory.depth)
            if draft == -1:
                tl.store(state, matrix)
            if layer.journal:
                tl.store(log + draft * layer.memory.entry + columns, update, is_column & logged)
            elif logged:
                tl.store(log + draft * layer.memory.entry + cells, matrix)
