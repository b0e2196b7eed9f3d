"""The specification of `LatentOps`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forerun.backends.reference.arrays import Floats, Ints, log_softmax, stack
from forerun.backends.reference.rounding import rotated
from forerun.contracts.batch import PAGE, Rows, Run
from forerun.contracts.latent import FP4, FP8, LatentKV, Minifloat
from forerun.contracts.state import Pooled, Ring


@dataclass(frozen=True)
class RingCache:
    spec: Ring
    rows: Floats
    """`[states, size, width]`"""

    def advance(self, x: Floats, rows: Rows[Any]) -> list[Floats]:
        """For each row, the rows of its span, oldest first. The ring then takes these rows in."""
        spans, size, span = [x[:0]] * len(x), self.spec.size, self.spec.span
        for run in map(Run._make, rows.runs):
            start, own = rows.cells[run.first], x[run.first : run.first + run.rows]
            before = self.rows[run.source, np.arange(max(0, start + 1 - span), start) % size]
            for number in range(run.rows):
                spans[run.first + number] = np.concatenate([before, own[: number + 1]])[-span:]
            if run.source >= 0:
                self.rows[run.target] = self.rows[run.source]
            for number, row in enumerate(own[: run.sure + size - span]):
                self.rows[run.target, (start + number) % size] = row
        return spans


@dataclass(frozen=True)
class PooledCache:
    spec: Pooled
    rows: Floats
    """`[pages, rows a page, width]`"""

    def places(self, rows: Rows[Ints], number: int, groups: Any) -> tuple[Any, Any]:
        """Where row `number`'s sequence keeps these groups."""
        last = (groups + 1) * self.spec.ratio - 1
        return rows.pages[rows.slots[number], last // PAGE], last % PAGE // self.spec.ratio

    def visible(self, rows: Rows[Ints], number: int) -> Floats:
        count, reach = rows.kv_lens[number] // self.spec.ratio, self.spec.reach
        groups = np.arange(max(0, count - reach) if reach else 0, count)
        return np.asarray(self.rows[self.places(rows, number, groups)])


def _rounded(values: Floats, kind: Minifloat) -> Floats:
    out = values.copy()
    for start in range(0, len(values), kind.block):
        block = values[start : start + kind.block]
        needed = max(np.abs(block).max(), np.float32(kind.floor)) / np.float32(kind.largest)
        scale = 2 ** np.ceil(np.log2(float(needed)))
        powers = 2 ** np.floor(
            np.log2(np.maximum(np.abs(block, dtype=np.float64), scale * kind.least_normal))
        )
        steps = powers / 2**kind.fraction_bits
        out[start : start + kind.block] = np.round(block / steps) * steps
    return out


class ReferenceLatentOps:
    def hyper_gates(self, logits: Floats, streams: int, rounds: int, eps: float) -> Sequence[Floats]:
        def gates(row: NDArray[np.float64]) -> NDArray[Any]:
            pre, post = np.exp(-np.logaddexp(0, -row[: 2 * streams])).reshape(2, streams)
            carry = np.exp(log_softmax(row[2 * streams :].reshape(streams, streams))) + eps
            for axis in (0, *(1, 0) * (rounds - 1)):
                carry /= carry.sum(axis=axis, keepdims=True) + eps
            return np.concatenate([pre + eps, 2 * post, carry.T.ravel()])

        return np.hsplit(
            stack(map(gates, logits.astype(np.float64)), logits.shape[1]), [streams, 2 * streams]
        )

    def rope_pairs(self, x: Floats, cos_sin: Floats, head_dim: int, backwards: bool = False) -> Floats:
        cos, sin = np.split(cos_sin[:, None], 2, axis=2)
        sin, heads = -sin if backwards else sin, x.reshape(len(x), x.shape[1] // head_dim, head_dim).copy()
        a, b = heads[..., -cos_sin.shape[1] :: 2], heads[..., 1 - cos_sin.shape[1] :: 2]
        a[:], b[:] = a * cos - b * sin, b * cos + a * sin
        return heads.reshape(x.shape)

    def block_linear(self, x: Floats, matrices: Sequence[Any]) -> Floats:
        blocks = zip(np.hsplit(x, len(matrices)), (matrix.parts[0] for matrix in matrices), strict=True)
        return np.hstack([stack((part @ row.copy() for row in block), len(part)) for block, part in blocks])

    def round_fp8(self, x: Floats, columns: int) -> Floats:
        return stack((np.concatenate([_rounded(row[:columns], FP8), row[columns:]]) for row in x), x.shape[1])

    def round_fp4(self, x: Floats, head_dim: int) -> Floats:
        return stack((_rounded(rotated(head, head_dim), FP4) for head in x.reshape(-1, head_dim)), x.shape[1])

    def pool(self, x: Floats, ring: RingCache, rows: Rows[Ints], ratio: int) -> Floats:
        width = x.shape[1] // 2 * ratio // ring.spec.span

        def pooled(span: Floats, cell: int) -> NDArray[Any]:
            if (cell + 1) % ratio:
                return np.zeros(width)
            values, scores = (
                np.vstack([p[:-ratio, :width], p[-ratio:, -width:]]) for p in np.hsplit(span, 2)
            )
            return np.asarray((np.exp(log_softmax(scores.T)) * values.T).sum(axis=1))

        return stack(map(pooled, ring.advance(x, rows), rows.cells), width)

    def store_pooled(self, cache: PooledCache, x: Floats, rows: Rows[Ints]) -> None:
        for number in np.flatnonzero((rows.cells + 1) % cache.spec.ratio == 0).tolist():
            cache.rows[cache.places(rows, number, rows.cells[number] // cache.spec.ratio)] = x[number]

    def select(
        self, queries: Floats, weights: Floats, keys: PooledCache, rows: Rows[Ints], count: int
    ) -> Ints:
        out = np.full((len(queries), count), -1, np.int32)
        for number, (query, weight) in enumerate(zip(queries, weights, strict=True)):
            dots = keys.visible(rows, number).astype(np.float64) @ query.reshape(len(weight), -1).T
            best = np.argsort(-(np.maximum(dots, 0) * weight).sum(axis=1), kind="stable")[:count]
            out[number, : len(best)] = np.sort(best)
        return out

    def latent_attention(
        self, queries: Floats, sinks: Floats, latent_kv: LatentKV, rows: Rows[Ints], scale: float
    ) -> Floats:
        spans = latent_kv.ring.advance(latent_kv.latest, rows) if latent_kv.ring else None

        def attend(number: int) -> NDArray[Any]:
            seen = [spans[number]] if spans else []
            if latent_kv.pooled:
                far = latent_kv.pooled.visible(rows, number)
                seen.append(far if latent_kv.chosen is None else far[latent_kv.chosen[number, : len(far)]])
            keys = np.vstack(seen).astype(np.float64)
            scores = queries[number].reshape(len(sinks), -1) @ keys.T * scale
            return np.ravel(np.exp(log_softmax(np.column_stack([sinks, scores])))[:, 1:] @ keys)

        return stack(map(attend, range(len(queries))), queries.shape[1])
