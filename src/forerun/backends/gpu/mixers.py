"""The ops that mix a sequence's rows: paged attention and DeltaNet."""

from typing import Any

import torch
import triton.language as tl

from forerun.backends.common.memory import power_of_two
from forerun.backends.gpu import meter
from forerun.backends.gpu.kernels import attention, recurrent, rowwise
from forerun.backends.gpu.kernels.common import fixed_all
from forerun.backends.gpu.kernels.jobs import Scatter
from forerun.backends.gpu.memory import Place
from forerun.backends.gpu.recorder import Recorder
from forerun.backends.gpu.storage import PagedCache, RecurrentCache, journal_columns
from forerun.backends.gpu.tensor import Tensor
from forerun.contracts.batch import PAGE, Delta, Rows

CONVOLVED_ROWS, CONVOLVED_COLUMNS = 16, 64


class MixerRecorder(Recorder):
    def store(self, cache: PagedCache, keys: Tensor, values: Tensor, rows: Rows[Tensor]) -> None:
        assert keys.width == values.width == cache.spec.heads * cache.spec.head_dim
        places = self._once(
            (rows.slots, rows.cells, rows.pages), lambda: self._indices(self._cell(rows), keys)
        )
        for x, at in (keys, cache.keys), (values, cache.values):
            self.schedule.write(x, Scatter(at, x.width, cache.page_stride, places, tl.constexpr(PAGE)))

    def _tiles(self, slots: Tensor, height: int) -> Place:
        tiles = Place.new(slots.length.capacity + 2, torch.int32)
        constants = {"HEIGHT": height, "ROOM": power_of_two(max(slots.length.capacity, 256))}
        arguments = self._read(slots).at, slots.length.place, tiles
        self.schedule.launch(attention.tile_rows, arguments, slots.length, lambda _: ((1,), constants))
        return tiles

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
        group, padded_dim = queries.width // (heads * head_dim), power_of_two(max(head_dim, 16))
        lines, stages, sharers = tuning.attention(self._card, padded_dim)
        lines, partials = max(lines, power_of_two(group)), length.capacity * heads * group * tuning.splits
        block = min(max(tuning.cells * 256 // padded_dim, 16), PAGE)
        halves = self.schedule.copy(queries, torch.float16).node
        tiles = self._once((rows.slots, lines // group), lambda: self._tiles(rows.slots, lines // group))
        layer = attention.Attention._make(
            (
                *cache[1:],
                *(self._read(each).at for each in (rows.slots, rows.cells, rows.kv_lens)),
                self._read(rows.pages),
                Place.new(partials * head_dim),
                Place.new(partials * 2),
                *fixed_all(window, float(softcap), heads, group, head_dim, padded_dim, block, tuning.splits),
            )
        )
        constants = {"LINES": lines, "STAGES": stages}
        self.schedule.launch(
            attention.attend,
            (layer, halves, tiles, float(scale)),
            length,
            lambda rows: ((min(rows, sharers), heads, tuning.splits), constants),
            meter.for_each_cell("attention", 4 * heads * head_dim, rows, window),
        )
        out = Tensor.new(length, queries.width)
        arguments = layer, sinks and sinks.node.at, out.node, length.place
        self.schedule.launch(attention.gather, arguments, length, lambda rows: ((rows, heads * group), {}))
        return out

    def _over_runs(
        self,
        kernel: Any,
        arguments: tuple[Any, ...],
        rows: Rows[Any],
        programs: int,
        options: dict[str, Any],
        state_bytes: int,
    ) -> None:
        """Several programs share the runs, if that is needed to fill the card."""
        assert isinstance(rows.runs, Tensor), "recurrent layers need the rows' runs"
        sharers = max(1, 16 * self._card.processors // (programs * options["num_warps"]))
        arguments = *arguments, self._read(rows.runs).at, rows.runs.length.place
        self.schedule.launch(
            kernel,
            arguments,
            rows.runs.length,
            lambda runs: ((programs, min(runs, sharers)), options),
            meter.for_each(kernel.__name__, state_bytes, rows.runs.length),
        )

    def convolve(self, x: Tensor, weights: Tensor, cache: RecurrentCache, rows: Rows[Any]) -> list[Tensor]:
        out, taps = Tensor.new(x.length, x.width), cache.spec.taps
        arguments = self._repeated(x).node, weights.node, out.node, cache.inputs
        options = {
            "TAPS": taps,
            "ROWS": max(CONVOLVED_ROWS, power_of_two(taps)),
            "COLUMNS": CONVOLVED_COLUMNS,
        }
        self._over_runs(
            recurrent.convolve,
            arguments,
            rows,
            -(-x.width // CONVOLVED_COLUMNS),
            options | {"num_warps": 8},
            4 * (taps - 1) * x.width,
        )
        queries, keys, values = cache.spec.widths
        return [out.columns(0, queries), out.columns(queries, keys), out.columns(queries + keys, values)]

    def delta_rule(self, inputs: Delta[Tensor], cache: RecurrentCache, rows: Rows[Any]) -> Tensor:
        spec, memory = cache.spec, cache.matrices.memory
        inputs = Delta._make(map(self.schedule.stored, inputs))
        out = Tensor.new(inputs.values.length, inputs.values.width)
        arguments = *(tensor.node for tensor in inputs), out.node, cache.matrices
        strips = spec.value_heads * -(-spec.value_dim // recurrent.STRIP.value)
        options = {"STAGES": self._tuning.delta_stages, "num_warps": 1}
        self._over_runs(recurrent.delta_rule, arguments, rows, strips, options, 4 * spec.key_dim * out.width)
        if cache.matrices.journal and memory.depth.value:
            runs = rows.runs
            assert isinstance(runs, Tensor)
            entry = rowwise.Entry(
                runs.node.at,
                runs.length.place,
                tl.constexpr(power_of_two(runs.length.capacity)),
                memory.depth,
            )
            places = self._once((runs, memory.depth.value), lambda: self._indices(entry, out))
            for x, start in zip((inputs.keys, inputs.decays), journal_columns(spec), strict=True):
                self.schedule.write(
                    x,
                    Scatter(memory.logs + start, memory.entry.value, memory.log_stride, places, memory.depth),
                )
        return out
