"""The ops that mix a sequence's rows: paged attention and DeltaNet."""

from typing import Any

from forerun.backends.cpu import calls
from forerun.backends.cpu.layout import LANES
from forerun.backends.cpu.memory import Buffer, Place
from forerun.backends.cpu.recorder import Recorder, cells_of, optional, runs_of
from forerun.backends.cpu.storage import RecurrentCache
from forerun.backends.cpu.tensor import Tensor
from forerun.contracts.batch import PAGE, Delta, Rows


class MixerRecorder(Recorder):
    def store(self, cache: calls.Pages, keys: Tensor, values: Tensor, rows: Rows[Tensor]) -> None:
        assert keys.width == values.width == cache.heads * cache.head_dim
        self._need_scratch(cache.head_dim + LANES)
        self._rowwise(
            "attention.store_cells", keys.length, calls.Store(keys.view, values.view, cache, cells_of(rows))
        )

    def attention(
        self,
        queries: Tensor,
        cache: calls.Pages,
        rows: Rows[Tensor],
        scale: float,
        window: int = 0,
        sinks: Tensor | None = None,
        softcap: float = 0,
    ) -> Tensor:
        assert queries.width % (cache.heads * cache.head_dim) == 0
        out = Tensor.new(queries.length, queries.width)
        spans = -(-rows.pages.width * PAGE // calls.SPLIT)
        room = max(queries.length.capacity, calls.ATTENTION_ROWS * spans)
        size = cache.strips * calls.STRIP + 2 * LANES
        partials = Place(Buffer(4 * room * (queries.width // cache.head_dim) * size))
        self._need_scratch(calls.ATTENTION_ROWS * (calls.SPLIT + size + cache.head_dim + LANES))
        arguments = calls.Attend(
            out.view,
            queries.view,
            cache,
            cells_of(rows),
            partials,
            room,
            float(scale),
            window,
            optional(sinks, queries),
            float(softcap),
        )
        self._alone("attention.attend", arguments)
        self._rowwise("attention.gather", out.length, arguments)
        return out

    def convolve(self, x: Tensor, weights: Tensor, cache: RecurrentCache, rows: Rows[Any]) -> list[Tensor]:
        out = Tensor.new(x.length, x.width)
        self._need_scratch(cache.spec.taps * calls.CHANNELS)
        arguments = calls.Convolve(runs_of(rows), out.view, x.view, weights.view, cache.inputs)
        self._alone("recurrent.convolve", arguments)
        queries, keys, values = cache.spec.widths
        return [out.columns(0, queries), out.columns(queries, keys), out.columns(queries + keys, values)]

    def decay(self, x: Tensor, rates: Tensor) -> Tensor:
        return self._pair("rowwise.decay", x, rates)

    def delta_rule(self, inputs: Delta[Tensor], cache: RecurrentCache, rows: Rows[Any]) -> Tensor:
        spec, out = cache.spec, Tensor.new(inputs.values.length, inputs.values.width)
        self._need_scratch((spec.key_dim + 2) * calls.STRIP)
        views = out.view, *(tensor.view for tensor in inputs)
        shape = cache.entries, spec.key_dim, spec.value_dim, spec.tiled
        self._alone(
            "recurrent.delta_rule", calls.DeltaRule._make((runs_of(rows), *views, cache.matrices, *shape))
        )
        return out
