"""The ops that mix a sequence's rows: paged attention and DeltaNet."""

from typing import Any

from forerun.backends.cpu import calls
from forerun.backends.cpu.layout import LANES
from forerun.backends.cpu.memory import Buffer, Place
from forerun.backends.cpu.recorder import Call, Phase, Recorder, cells_of, optional, runs_of
from forerun.backends.cpu.storage import PagedCache, RecurrentCache
from forerun.backends.cpu.tensor import Tensor
from forerun.contracts.batch import PAGE, TREE_DRAFTS, Delta, Rows
from forerun.contracts.kv_types import Coding
from forerun.contracts.state import State


def _runs_and_paths(rows: Rows[Any]) -> tuple[calls.Ints, calls.Ints]:
    return runs_of(rows), optional(rows.paths or None, rows.runs or rows.slots)


class MixerRecorder(Recorder):
    def _rotated(self, x: Tensor, coding: Coding) -> Tensor:
        if not coding.rotation:
            return x
        out = Tensor.new(x.length, x.width)
        self._rowwise("pages.rotate", x.length, calls.Rotate(out.view, x.view, coding.rotation))
        return out

    def store(self, cache: PagedCache, keys: Tensor, values: Tensor, rows: Rows[Tensor]) -> None:
        assert keys.width == values.width == cache.spec.heads * cache.spec.head_dim
        keys, values = map(self._rotated, (keys, values), cache.spec.codings)
        self._need_scratch(cache.spec.head_dim + LANES)
        arguments = calls.Store(keys.view, values.view, cache.pages, cells_of(rows))
        self._rowwise("pages.store_cells", keys.length, arguments)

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
        pages, (of_keys, of_values) = cache.pages, cache.spec.codings
        assert queries.width % (pages.heads * pages.head_dim) == 0
        queries, out = self._rotated(queries, of_keys), Tensor.new(queries.length, queries.width)
        spans = -(-rows.pages.width * PAGE // calls.SPLIT)
        room = max(queries.length.capacity, calls.ATTENTION_ROWS * spans)
        size = pages.strips * calls.STRIP + 2 * LANES
        partials = Place(Buffer(4 * room * (queries.width // pages.head_dim) * size))
        self._need_scratch(calls.ATTENTION_ROWS * (calls.SPLIT + PAGE + size + pages.head_dim + LANES))
        arguments = calls.Attend(
            out.view,
            queries.view,
            pages,
            cells_of(rows),
            partials,
            room,
            float(scale),
            window,
            optional(sinks, queries),
            float(softcap),
        )
        self._alone(f"attention.attend.{of_keys.bits}_{of_values.bits}", arguments)
        self._rowwise("attention.gather", out.length, arguments)
        return self._rotated(out, of_values)

    def keep_path(self, state: State, rows: Rows[Tensor], ends: Tensor) -> None:
        """All layers' calls have the same tasks, so they share a phase."""
        if isinstance(rows.paths, tuple):
            return
        kept, moves = calls.Kept(cells_of(rows), ends.view), []
        for cache in state.caches:
            if isinstance(cache, PagedCache):
                moves.append(Call("pages.keep_cells", calls.KeepCells(kept, cache.pages)))
            elif isinstance(cache, RecurrentCache):
                moves += [
                    Call("recurrent.keep_entries", calls.KeepEntries(kept, runs_of(rows), memory, strips))
                    for memory, strips in ((cache.inputs, 1), (cache.matrices, cache.strips))
                ]
        if moves:
            self.phases.append(Phase(moves, None))

    def convolve(self, x: Tensor, weights: Tensor, cache: RecurrentCache, rows: Rows[Any]) -> list[Tensor]:
        out = Tensor.new(x.length, x.width)
        self._need_scratch(cache.spec.taps * calls.CHANNELS)
        arguments = calls.Convolve(*_runs_and_paths(rows), out.view, x.view, weights.view, cache.inputs)
        self._alone("recurrent.convolve", arguments)
        queries, keys, values = cache.spec.widths
        return [out.columns(0, queries), out.columns(queries, keys), out.columns(queries + keys, values)]

    def decay(self, x: Tensor, rates: Tensor) -> Tensor:
        return self._pair("rowwise.decay", x, rates)

    def delta_rule(self, inputs: Delta[Tensor], cache: RecurrentCache, rows: Rows[Any]) -> Tensor:
        spec, out = cache.spec, Tensor.new(inputs.values.length, inputs.values.width)
        self._need_scratch(((1 + TREE_DRAFTS * bool(rows.paths)) * spec.key_dim + 2) * calls.STRIP)
        views = out.view, *(tensor.view for tensor in inputs)
        shape = cache.entries, spec.key_dim, spec.value_dim, spec.tiled
        self._alone(
            "recurrent.delta_rule",
            calls.DeltaRule._make((*_runs_and_paths(rows), *views, cache.matrices, *shape)),
        )
        return out
