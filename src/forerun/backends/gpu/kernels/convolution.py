"""DeltaNet's causal convolution, as an expression's leaves.

`recurrent.plan_runs` says where each earlier input is, by a *source*: four times an index, plus its kind.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from forerun.backends.gpu.kernels.common import Fixed, LateNorm, Pointer, Read, Tile, silu, summed

NOTHING, ROW, LOG, STATE = map(tl.constexpr, range(4))
"""The index is of the step's rows, of all logs' entries, or of all states' lines."""


class Memory(NamedTuple):
    """One part of a layer's storage. A log is `depth` entries."""

    states: Pointer
    state_stride: int
    logs: Pointer
    log_stride: int
    depth: Fixed
    entry: Fixed
    """The size of one."""


class Convolved(NamedTuple):
    """The result's columns from `start` on. Of the kind "carried", a row is instead a run's next state."""

    x: Read | LateNorm
    weights: Read
    memory: Memory
    sources: Pointer
    """`[rows, past]`, oldest first."""
    past: Fixed
    start: Fixed
    kind: Fixed = tl.constexpr("convolved")


@triton.jit
def _input(node: Convolved, source: Tile, columns: Tile, mask: Tile) -> Tile:
    DEPTH: tl.constexpr = max(node.memory.depth, 1)
    kind, index = source & 3, source >> 2
    entry = (index // DEPTH).to(tl.int64) * node.memory.log_stride + index % DEPTH * node.memory.entry
    line = (index // node.past).to(
        tl.int64
    ) * node.memory.state_stride + index % node.past * node.memory.entry
    logged = tl.load(node.memory.logs + entry + columns, mask & (kind == LOG), 0)
    old = tl.load(node.memory.states + line + columns, mask & (kind == STATE), 0)
    new = summed(node.x, tl.where(kind == ROW, index, 0), columns, mask & (kind == ROW))
    return tl.where(kind == ROW, new, tl.where(kind == LOG, logged, old))


@triton.jit
def convolved(node: Convolved, row: Tile, columns: Tile, mask: Tile) -> Tile:
    columns += node.start
    weights = node.weights.at + columns
    sums = summed(node.x, row, columns, mask) * tl.load(weights + node.past * node.weights.stride, mask, 0)
    for tap in tl.static_range(node.past):
        earlier = _input(node, tl.load(node.sources + row * node.past + tap), columns, mask)
        sums += earlier * tl.load(weights + tap * node.weights.stride, mask, 0)
    return silu(sums)


@triton.jit
def carried(node: Convolved, run: Tile, columns: Tile, mask: Tile) -> Tile:
    source = tl.load(node.sources + run * node.past + columns // node.memory.entry, mask, NOTHING)
    return _input(node, source, columns % node.memory.entry, mask)
