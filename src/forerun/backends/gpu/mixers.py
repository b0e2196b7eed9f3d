"""The ops that mix a sequence's rows: DeltaNet, beside attention, and keeping a tree's path in both."""

from typing import Any

import torch
import triton.language as tl

from forerun.backends.gpu import meter
from forerun.backends.gpu.attention import AttentionRecorder
from forerun.backends.gpu.kernels import recurrent, trees
from forerun.backends.gpu.kernels.common import fixed_all
from forerun.backends.gpu.kernels.convolution import Convolved, Memory
from forerun.backends.gpu.kernels.jobs import Scatter
from forerun.backends.gpu.memory import Place
from forerun.backends.gpu.schedule import Grid
from forerun.backends.gpu.storage import RecurrentCache, Storage, journal_columns
from forerun.backends.gpu.tensor import Length, Tensor
from forerun.contracts.batch import Delta, Rows
from forerun.contracts.state import State

END_SHARERS = 4

UNROLLED_ROWS = 128
"""From this many rows on, the delta rule's loop is unrolled. Fewer would not repay fetching its code."""


class MixerRecorder(AttentionRecorder):
    _convolved: Convolved
    """The latest convolution."""

    def keep_path(self, state: State, rows: Rows[Any], ends: Tensor) -> None:
        assert isinstance(state, Storage)
        (movable, pieces), paths = state.movable, self._paths(rows)
        if pieces and paths:
            runs = (
                self.schedule.read(rows.runs).at
                if isinstance(rows.runs, Tensor) and pieces > movable.paged
                else None
            )
            arguments = movable, self._cell(rows), paths, runs, self.schedule.read(ends).at, ends.length.place
            self.schedule.flush()
            # A single row lies in its place already, but a graph may not be empty.
            grid, idle = (pieces, min(ends.length.capacity, END_SHARERS)), int(bool(self.schedule.calls))
            self.schedule.launch(
                trees.keep_path, arguments, rows.slots.length, lambda rows: (grid * (rows > idle), {})
            )
            self.schedule.seal()

    def _plan_runs(self, rows: Rows[Any], length: Length, cache: RecurrentCache) -> recurrent.Plan:
        runs, past, depth = rows.runs, cache.spec.taps - 1, cache.inputs.depth.value
        assert isinstance(runs, Tensor), "recurrent layers need the rows' runs"

        def make() -> recurrent.Plan:
            most, count = length.capacity, runs.length.capacity
            sizes = most * past, count * past, most, count, count * recurrent.WALK.value
            plan = recurrent.Plan._make(Place.new(size, torch.int32) for size in sizes)
            arguments = plan, self.schedule.read(runs).at, self._paths(rows), runs.length.place
            constants = {"PAST": past, "DEPTH": depth}
            self.schedule.launch(recurrent.plan_runs, arguments, runs.length, lambda n: ((n, 2), constants))
            return plan

        return self._once((runs, rows.paths, past, depth), make)

    def convolve(self, x: Tensor, weights: Tensor, cache: RecurrentCache, rows: Rows[Any]) -> list[Tensor]:
        """The results are expressions that read the state and the log, so `delta_rule` updates those."""
        x, plan, widths = self._repeated(x), self._plan_runs(rows, x.length, cache), cache.spec.widths
        node = Convolved(x.node, weights.node, cache.inputs, plan.sources, *fixed_all(cache.spec.taps - 1, 0))
        self._convolved = node
        starts = 0, widths[0], widths[0] + widths[1]
        return [
            Tensor(node._replace(start=tl.constexpr(start)), x.length, width)
            for start, width in zip(starts, widths, strict=True)
        ]

    def delta_rule(self, inputs: Delta[Tensor], cache: RecurrentCache, rows: Rows[Any]) -> Tensor:
        spec, length, runs, convolved = cache.spec, inputs.values.length, rows.runs, self._convolved
        assert isinstance(runs, Tensor) and convolved.memory is cache.inputs, "convolve comes first"
        plan, inputs = self._plan_runs(rows, length, cache), Delta._make(map(self.schedule.stored, inputs))
        carried = convolved._replace(sources=plan.carried, kind=tl.constexpr("carried"))
        width = (spec.taps - 1) * sum(spec.widths)
        latest = self.schedule.copy(Tensor(carried, runs.length, width)) if width else None
        out = Tensor.new(length, inputs.values.width)
        strips = spec.value_heads * -(-spec.value_dim // recurrent.STRIP.value)
        sharers = min(max(1, 16 * self._card.processors // strips), runs.length.capacity)
        branches = isinstance(rows.paths, Tensor)

        def grid(rows: int) -> Grid:
            options = {"WALKS": branches and rows > 1, "UNROLL": 2 if rows >= UNROLLED_ROWS else 1}
            return (strips, min(rows, sharers)), options | {
                "STAGES": self._tuning.delta_stages,
                "num_warps": 1,
            }

        *given, results = (x.node._replace(stride=tl.constexpr(x.node.stride)) for x in (*inputs, out))
        arguments = recurrent.Inputs(*given), results, cache.matrices, plan.walks, self.schedule.read(runs).at
        read = meter.for_each("delta_rule", 4 * spec.key_dim * out.width, runs.length)
        self.schedule.flush()
        self.schedule.launch(recurrent.delta_rule, (*arguments, runs.length.place), length, grid, read)
        self.schedule.seal()
        if latest:
            states, stride = cache.inputs[:2]
            self.schedule.write(latest, Scatter(states, 0, stride, plan.targets, tl.constexpr(1)))
        self._log(Tensor(convolved.x, length, sum(spec.widths)), cache.inputs, 0, plan)
        if cache.matrices.journal:
            for x, start in zip((inputs.keys, inputs.decays), journal_columns(spec), strict=True):
                self._log(x, cache.matrices.memory, start, plan)
        return out

    def _log(self, x: Tensor, memory: Memory, start: int, plan: recurrent.Plan) -> None:
        """Write the drafts' rows to their entries, from column `start`."""
        if memory.depth.value:
            lines = memory.logs + start, memory.entry.value, memory.log_stride
            self.schedule.write(x, Scatter(*lines, plan.entries, memory.depth))
