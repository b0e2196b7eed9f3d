"""The ops on paged K/V: storing it, and attending to it."""

from dataclasses import replace
from typing import Any

import torch
import triton.language as tl

from forerun.backends.common.memory import power_of_two
from forerun.backends.gpu import meter
from forerun.backends.gpu.kernels.attention import Attention, Shape, attend
from forerun.backends.gpu.kernels.attention_plan import PLANNED_ROWS, SPARE, TAIL, Plan, plan_attention
from forerun.backends.gpu.kernels.common import fixed_all
from forerun.backends.gpu.kernels.jobs import Scatter
from forerun.backends.gpu.kernels.merge import Merged, merge_section
from forerun.backends.gpu.kernels.planes import Quantized
from forerun.backends.gpu.kernels.rowwise import Rotate
from forerun.backends.gpu.memory import Place
from forerun.backends.gpu.recorder import Recorder
from forerun.backends.gpu.schedule import Grid
from forerun.backends.gpu.storage import PagedCache
from forerun.backends.gpu.tensor import Length, Tensor
from forerun.contracts.batch import PAGE, Rows
from forerun.contracts.kv_types import Coding

ATTENDING = 4
"""The most programs of attention for each processor, unless one row needs more."""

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


def _section_of(plan: Plan, start: int, section: int) -> Plan:
    """The plan of the section that begins at row `start`."""
    part = start // section * (section + SPARE.value)
    offsets = part, part, part, 4 * start, TAIL.value * start
    return Plan._make(place + offset for place, offset in zip(plan, offsets, strict=True))


class AttentionRecorder(Recorder):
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
        return self.schedule.read(rows.paths).at if isinstance(rows.paths, Tensor) else None

    def _plan_attention(self, rows: Rows[Tensor], window: int, height: int, section: int) -> Plan:
        length, most = rows.slots.length, rows.slots.length.capacity
        sections = -(-most // section)
        sizes = *[sections * (section + SPARE.value)] * 3, 4 * most, TAIL.value * most
        plan = Plan._make(Place.new(size, torch.int32) for size in sizes)
        constants = {"WINDOW": window, "HEIGHT": height, "SECTIONS": sections}
        constants["ROOM"] = power_of_two(max(section, 256))
        self.schedule.launch(
            plan_attention,
            (
                plan,
                self._cell(rows),
                self.schedule.read(rows.kv_lens).at,
                self._paths(rows),
                length.place,
                section,
            ),
            length,
            lambda rows: ((2 * sections + -(-rows // PLANNED_ROWS.value),), constants),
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
        section = section_rows(length.capacity, queries.width, tuning.splits)
        lines = max(tuning.attention(self._card, padded_dim)[0], power_of_two(group))
        partials = section * heads * group * tuning.splits
        block, height = min(max(tuning.cells * 256 // padded_dim, 16), PAGE), lines // group
        plan = self._once(
            (rows.slots, rows.cells, rows.kv_lens, rows.pages, rows.paths, window, height, section),
            lambda: self._plan_attention(rows, window, height, section),
        )
        of_keys, of_values = cache.spec.codings
        halves = self.schedule.copy(self._rotated(queries, head_dim, of_keys), torch.float16).node
        transposable = tuning.transposes(padded_dim, max(of_keys.bits, of_values.bits))
        constants = fixed_all(window > 0, float(softcap), group, transposable, tuning.ptx)
        layer = Attention(cache.keys, cache.values, self.schedule.read(rows.pages), *constants)
        out = Merged(
            Place.new(partials * head_dim),
            Place.new(partials * 2),
            plan.limits,
            sinks and sinks.node.at,
            Place.new((length.capacity - section) * queries.width) if section < length.capacity else None,
            section,
            *fixed_all(heads * group, head_dim, block, tuning.splits, window > 0),
        )
        most_programs = max(tuning.splits, ATTENDING * self._card.processors // heads)

        def take_section(start: int, read: meter.Meter) -> None:
            def grid(rows: int) -> Grid:
                programs = min((rows - start) * tuning.splits, most_programs)
                return (heads, programs) * (rows > start), {"shape": self._shape(layer, lines, rows)}

            own = _section_of(plan, start, section), halves._replace(at=halves.at + start * halves.stride)
            self.schedule.launch(attend, (layer, out, *own, float(scale)), length, grid, read)

        # The first section comes last and is merged by its reader, so that a short step has one launch.
        for start in range(section, length.capacity, section):
            take_section(start, meter.Meter("attention"))
            self._merge_section(out, start, length)
        take_section(0, meter.for_each_cell("attention", cache.spec.cell_bytes, rows, window))
        return self._rotated(Tensor(out, length, queries.width, group=head_dim), head_dim, of_values)

    def _shape(self, layer: Attention, lines: int, rows: int) -> Shape:
        tuning, keys, group = self._tuning, layer.keys, layer.group.value
        programs = -(-rows * group // lines) * keys.heads.value * tuning.splits
        crowded = programs > self._card.processors and keys.bits.value == 16
        stages = tuning.attention(self._card, keys.padded_dim.value, crowded)[1]
        transposed = layer.transposable.value and rows * group <= tuning.transposed_lines
        return Shape(*fixed_all(*((tuning.transposed_lines, 0) if transposed else (lines, 1)), stages))

    def _merge_section(self, out: Merged, start: int, length: Length) -> None:
        heads, head_dim, lanes = out.heads.value, out.head_dim.value, power_of_two(out.head_dim.value)
        lines = max(1, MERGED_COLUMNS // lanes)
        assert out.later
        later = out.later + (start - out.section) * heads * head_dim

        def grid(rows: int) -> Grid:
            programs = min(rows - start, out.section), -(-heads // lines)
            return programs * (rows > start), {"LINES": lines, "LANES": lanes}

        own = out._replace(limits=out.limits + 4 * start, later=later)
        self.schedule.launch(merge_section, (own, start, length.place), length, grid)
