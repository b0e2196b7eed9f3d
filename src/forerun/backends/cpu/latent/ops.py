"""`LatentOps` for the CPU."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from forerun.backends.common.memory import round_up
from forerun.backends.cpu.calls import Map
from forerun.backends.cpu.latent import calls
from forerun.backends.cpu.layout import LANES
from forerun.backends.cpu.recorder import Recorder, cells_of, optional, runs_of
from forerun.backends.cpu.tensor import Tensor
from forerun.backends.cpu.weights import PackedMatrix
from forerun.contracts.batch import PAGE, Rows
from forerun.contracts.latent import LatentKV


def _recent(ring: calls.RingMemory, latest: Tensor, rows: Rows[Any]) -> calls.Recent:
    assert latest.width <= ring.row_stride <= latest.stride
    return calls.Recent(runs_of(rows), rows.slots.view, rows.cells.view, latest.view, ring)


class LatentRecorder(Recorder):
    def hyper_gates(self, logits: Tensor, streams: int, rounds: int, eps: float) -> list[Tensor]:
        assert streams <= LANES and logits.width == (2 + streams) * streams
        gates = [Tensor.new(logits.length, width) for width in (streams, streams, streams * streams)]
        pre, post, carry = (gate.view for gate in gates)
        self._need_scratch(streams * LANES)
        arguments = calls.HyperGates(pre, post, carry, logits.view, rounds, float(eps))
        self._rowwise("latent_rowwise.hyper_gates", logits.length, arguments)
        return gates

    def rope_pairs(self, x: Tensor, cos_sin: Tensor, head_dim: int, backwards: bool = False) -> Tensor:
        assert x.width % head_dim == 0 and cos_sin.width <= head_dim
        out = Tensor.new(x.length, x.width)
        arguments = calls.RopePairs(out.view, x.view, cos_sin.view, head_dim, backwards)
        self._rowwise("latent_rowwise.rope_pairs", x.length, arguments)
        return out

    def block_linear(self, x: Tensor, matrices: Sequence[PackedMatrix]) -> Tensor:
        width = x.width // len(matrices)
        return self.concat([self.linear(x.columns(n * width, width), m) for n, m in enumerate(matrices)])

    def round_fp8(self, x: Tensor, columns: int) -> Tensor:
        out = Tensor.new(x.length, x.width)
        self._rowwise("latent_rowwise.round_fp8", x.length, calls.Round(out.view, x.view, columns))
        return out

    def round_fp4(self, x: Tensor, head_dim: int) -> Tensor:
        assert head_dim.bit_count() == 1 and x.width % head_dim == 0
        out = Tensor.new(x.length, x.width)
        self._need_scratch(head_dim + LANES)
        self._rowwise("latent_rowwise.round_fp4", x.length, calls.Round(out.view, x.view, head_dim))
        return out

    def pool(self, x: Tensor, ring: calls.RingMemory, rows: Rows[Tensor], ratio: int) -> Tensor:
        out, recent = Tensor.new(x.length, x.width // 2 * ratio // ring.span), _recent(ring, x, rows)
        self._alone("latent_stateful.pool", calls.Pool(out.view, recent, ratio))
        self._alone("latent_stateful.remember", recent)
        return out

    def store_pooled(self, cache: calls.PooledPages, x: Tensor, rows: Rows[Tensor]) -> None:
        assert x.width <= cache.row_stride
        self._rowwise(
            "latent_stateful.store_pooled", x.length, calls.StorePooled(x.view, cache, cells_of(rows))
        )

    def select(
        self, queries: Tensor, weights: Tensor, keys: calls.PooledPages, rows: Rows[Tensor], count: int
    ) -> Tensor:
        length, width = queries.length, queries.width // weights.width
        scores, out = (
            Tensor.new(length, rows.pages.width * PAGE // keys.ratio),
            Tensor.new(length, count, np.int32),
        )
        self._need_scratch(
            (2 * calls.CELLS + 2) * LANES + (calls.CELLS + round_up(weights.width, LANES)) * width
        )
        self._alone(
            "latent_stateful.score",
            calls.Score(scores.view, queries.view, weights.view, keys, cells_of(rows), count),
        )
        self._rowwise(
            "latent_stateful.choose",
            length,
            calls.Choose(out.view, scores.view, rows.kv_lens.view, keys.ratio),
        )
        return out

    def latent_attention(
        self, queries: Tensor, sinks: Tensor, latent_kv: LatentKV, rows: Rows[Tensor], scale: float
    ) -> Tensor:
        out, unused = Tensor.new(queries.length, queries.width), queries.view
        recent = calls.Recent(unused, unused, unused, unused, calls.RingMemory(queries.place, 0, 0, 1, 0))
        if latent_kv.ring:
            halves = Tensor.new(queries.length, latent_kv.ring.row_stride)
            self._rowwise("latent_stateful.narrow", queries.length, Map(halves.view, latent_kv.latest.view))
            recent = _recent(latent_kv.ring, halves, rows)
        pages = latent_kv.pooled or calls.PooledPages(queries.place, 0, 0, 1, 0)
        self._need_scratch(
            (calls.CELLS + 1) * LANES + (2 * LANES + calls.CELLS) * (queries.width // sinks.width)
        )
        sources = recent, pages, optional(latent_kv.chosen, queries), cells_of(rows)
        self._alone(
            "latent_stateful.attend",
            calls.LatentAttend(out.view, queries.view, sinks.view, *sources, float(scale)),
        )
        if latent_kv.ring:
            self._alone("latent_stateful.remember", recent)
        return out
