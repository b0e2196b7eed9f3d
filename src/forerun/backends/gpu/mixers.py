"""The ops that mix a sequence's rows: paged attention and DeltaNet."""

from dataclasses import replace
from typing import Any

import torch
import triton.language as tl

from forerun.backends.common.memory import power_of_two
from forerun.backends.gpu import meter
from forerun.backends.gpu.kernels import attention, merge, recurrent, trees
from forerun.backends.gpu.kernels.common import fixed_all
from forerun.backends.gpu.kernels.convolution import Convolved, Memory
from forerun.backends.gpu.kernels.jobs import Scatter
from forerun.backends.gpu.kernels.merge import Merged
from forerun.backends.gpu.kernels.planes import Quantized
from forerun.backends.gpu.kernels.rowwise import Rotate
from forerun.backends.gpu.memory import Place
from forerun.backends.gpu.recorder import Recorder
from forerun.backends.gpu.schedule import Grid
from forerun.backends.gpu.storage import PagedCache, RecurrentCache, Storage, journal_columns
from forerun.backends.gpu.tensor import Length, Tensor
from forerun.contracts.batch import PAGE, Delta, Rows
from forerun.contracts.kv_types import Coding
from forerun.contracts.state import State

ATTENDING = 4
"""The most programs of attention for each processor, unless one row needs more."""

END_SHARERS = 4

PARTIAL_BYTES = 64 << 20
"""The room for attention's partial results, unless a section of `LEAST_SECTION` rows needs more."""
LEAST_SECTION = 128
MERGED_COLUMNS = 512
"""Of a program of `merge_section`."""


def section_rows(rows: int, queries: int, splits: int) -> int:
    """How many of a step's rows attend at once. A step that is only a little longer stays whole."""
    section = LEAST_SECTION * max(1, PARTIAL_BYTES // (4 * LEAST_SECTION * splits * max(queries, 1)))
    return section if 2 * rows > 3 * section else rows


def attention_bytes(rows: int, queries: int, splits: int) -> int:
    """The scratch of a step whose rows have so many `queries` values."""
    section = section_rows(rows, queries, splits)
    return 4 * queries * (section * splits + 2 * rows)


def _section_of(plan: attention.Plan, start: int, section: int) -> attention.Plan:
    """The plan of the section that begins at row `start`."""
    part = start // section * (section + attention.SPARE.value)
    offsets = part, part, part, 4 * start, attention.TAIL.value * start
    return attention.Plan._make(place + offset for place, offset in zip(plan, offsets, strict=True))


class MixerRecorder(Recorder):
    _convolved: Convolved
    """The latest convolution."""

    def store(self, cache: PagedCache, keys: Tensor, values: Tensor, rows: Rows[Tensor]) -> None:
        assert keys.width == values.width == cache.spec.heads * cache.spec.head_dim
        places = self._once(
            (rows.slots, rows.cells, rows.pages), lambda: self._indices(self._cell(rows), keys)
        )
        for x, plane, coding in zip((keys, values), cache[1:], cache.spec.codings, strict=True):
            self.schedule.write(
                self._rotated(x, cache.spec.head_dim, coding),
                Quantized(*plane[:4], tl.constexpr(x.width), places)
                if plane.scales
                else Scatter(plane.at, x.width, plane.page_stride, places, tl.constexpr(PAGE)),
            )

    def _rotated(self, x: Tensor, head_dim: int, coding: Coding) -> Tensor:
        if not coding.rotation:
            return x
        x = self._operand(x, x.group == head_dim)
        return replace(x, node=Rotate(x.node, tl.constexpr(coding.rotation)), group=head_dim)

    def _paths(self, rows: Rows[Any]) -> Place | None:
        return self._read(rows.paths).at if isinstance(rows.paths, Tensor) else None

    def _plan_attention(self, rows: Rows[Tensor], window: int, height: int, section: int) -> attention.Plan:
        length, most = rows.slots.length, rows.slots.length.capacity
        sections = -(-most // section)
        sizes = *[sections * (section + attention.SPARE.value)] * 3, 4 * most, attention.TAIL.value * most
        plan = attention.Plan._make(Place.new(size, torch.int32) for size in sizes)
        constants = {"WINDOW": window, "HEIGHT": height, "SECTIONS": sections}
        constants["ROOM"] = power_of_two(max(section, 256))
        self.schedule.launch(
            attention.plan_attention,
            (plan, self._cell(rows), self._read(rows.kv_lens).at, self._paths(rows), length.place, section),
            length,
            lambda rows: ((2 * sections + -(-rows // attention.PLANNED_ROWS.value),), constants),
        )
        return plan

    def attention(
        self,
        queries: Tensor,
        cache: PagedCache,
        rows: Rows[Tensor],
        scale: float,
        window: int = 0,
        sinks: Tensor | None = None,
        softcap: float = 0,
    ) -> Tensor:
        heads, head_dim, tuning, length = cache.spec.heads, cache.spec.head_dim, self._tuning, queries.length
        assert queries.width % (heads * head_dim) == 0
        group, padded_dim = queries.width // (heads * head_dim), cache.keys.padded_dim.value
        lines, stages = tuning.attention(self._card, padded_dim)
        section = section_rows(length.capacity, queries.width, tuning.splits)
        lines, partials = max(lines, power_of_two(group)), section * heads * group * tuning.splits
        block, height = min(max(tuning.cells * 256 // padded_dim, 16), PAGE), lines // group
        plan = self._once(
            (rows.slots, rows.cells, rows.kv_lens, rows.pages, rows.paths, window, height, section),
            lambda: self._plan_attention(rows, window, height, section),
        )
        of_keys, of_values = cache.spec.codings
        halves = self.schedule.copy(self._rotated(queries, head_dim, of_keys), torch.float16).node
        constants = fixed_all(window > 0, float(softcap), group, tuning.ptx)
        layer = attention.Attention(cache.keys, cache.values, self._read(rows.pages), *constants)
        out = Merged(
            Place.new(partials * head_dim),
            Place.new(partials * 2),
            plan.limits,
            sinks and sinks.node.at,
            Place.new((length.capacity - section) * queries.width) if section < length.capacity else None,
            section,
            *fixed_all(heads * group, head_dim, block, tuning.splits),
        )
        most_programs = max(tuning.splits, ATTENDING * self._card.processors // heads)

        def attend(start: int, read: meter.Meter) -> None:
            def grid(rows: int) -> Grid:
                programs = min((rows - start) * tuning.splits, most_programs)
                return (heads, programs) * (rows > start), {"LINES": lines, "STAGES": stages}

            own = _section_of(plan, start, section), halves._replace(at=halves.at + start * halves.stride)
            self.schedule.launch(attention.attend, (layer, out, *own, float(scale)), length, grid, read)

        # The first section comes last and is merged by its reader, so that a short step has one launch.
        for start in range(section, length.capacity, section):
            attend(start, meter.Meter("attention"))
            self._merge_section(out, start, length)
        attend(0, meter.for_each_cell("attention", cache.spec.cell_bytes, rows, window))
        return self._rotated(Tensor(out, length, queries.width, group=head_dim), head_dim, of_values)

    def _merge_section(self, out: Merged, start: int, length: Length) -> None:
        heads, head_dim, lanes = out.heads.value, out.head_dim.value, power_of_two(out.head_dim.value)
        lines = max(1, MERGED_COLUMNS // lanes)
        assert out.later
        later = out.later + (start - out.section) * heads * head_dim

        def grid(rows: int) -> Grid:
            programs = min(rows - start, out.section), -(-heads // lines)
            return programs * (rows > start), {"LINES": lines, "LANES": lanes}

        own = out._replace(limits=out.limits + 4 * start, later=later)
        self.schedule.launch(merge.merge_section, (own, start, length.place), length, grid)

    def keep_path(self, state: State, rows: Rows[Any], ends: Tensor) -> None:
        assert isinstance(state, Storage)
        (movable, pieces), paths = state.movable, self._paths(rows)
        if pieces and paths:
            runs = (
                self._read(rows.runs).at if isinstance(rows.runs, Tensor) and pieces > movable.paged else None
            )
            arguments = movable, self._cell(rows), paths, runs, self._read(ends).at, ends.length.place
            self.schedule.flush()
            self.schedule.launch(
                trees.keep_path, arguments, ends.length, lambda ends: ((pieces, min(ends, END_SHARERS)), {})
            )
            self.schedule.seal()

    def _plan_runs(self, rows: Rows[Any], length: Length, cache: RecurrentCache) -> recurrent.Plan:
        runs, past, depth = rows.runs, cache.spec.taps - 1, cache.inputs.depth.value
        assert isinstance(runs, Tensor), "recurrent layers need the rows' runs"

        def make() -> recurrent.Plan:
            most, count = length.capacity, runs.length.capacity
            sizes = most * past, count * past, most, count, count * recurrent.WALK.value
            plan = recurrent.Plan._make(Place.new(size, torch.int32) for size in sizes)
            arguments = plan, self._read(runs).at, self._paths(rows), runs.length.place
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
        sharers = max(1, 16 * self._card.processors // strips)
        options = {"STAGES": self._tuning.delta_stages, "num_warps": 1}
        arguments = recurrent.Inputs._make(x.node for x in inputs), out.node, cache.matrices
        walks = None if isinstance(rows.paths, tuple) else plan.walks
        self.schedule.flush()
        self.schedule.launch(
            recurrent.delta_rule,
            (*arguments, walks, self._read(runs).at, runs.length.place),
            runs.length,
            lambda runs: ((strips, min(runs, sharers)), options),
            meter.for_each("delta_rule", 4 * spec.key_dim * out.width, runs.length),
        )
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
