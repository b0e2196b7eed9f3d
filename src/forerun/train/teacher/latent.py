"""`LatentOps` in plain torch, on a GPU too."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from forerun.contracts.batch import Rows
from forerun.contracts.latent import FP4, FP8, LatentKV, Minifloat
from forerun.contracts.state import Pooled, Ring
from forerun.train.layers import Seen, attend
from forerun.train.teacher.layouts import PIECE_ROWS, Cache, Layout, Piece


def _rounded(x: Tensor, kind: Minifloat) -> Tensor:
    blocks: Tensor = pad(x.float(), (0, -x.shape[-1] % kind.block)).unflatten(-1, (-1, kind.block))
    scales = (blocks.abs().amax(-1, True).clamp(min=kind.floor) / kind.largest).log2().ceil().exp2()
    steps = blocks.abs().maximum(scales * kind.least_normal).log2().floor().exp2() / 2**kind.fraction_bits
    return torch.mul((blocks / steps).round(), steps).flatten(-2)[..., : x.shape[-1]]


def _butterfly(heads: Tensor, level: int) -> Tensor:
    low, high = heads.unflatten(-1, (-1, 2, 1 << level)).unbind(-2)
    return torch.cat([low + high, low - high], -1).flatten(-2)


class TorchLatentOps:
    def __init__(self, layout: Layout) -> None:
        self.layout = layout

    def hyper_gates(self, logits: Tensor, streams: int, rounds: int, eps: float) -> Sequence[Tensor]:
        pre, post, carry = logits.float().split([streams, streams, streams * streams], 1)
        carry = carry.unflatten(1, (streams, streams)).softmax(-1) + eps
        for axis in (1, *(2, 1) * (rounds - 1)):
            carry = carry / (carry.sum(axis, keepdim=True) + eps)
        return pre.sigmoid() + eps, 2 * post.sigmoid(), carry.mT.flatten(1)

    def rope_pairs(self, x: Tensor, cos_sin: Tensor, head_dim: int, backwards: bool = False) -> Tensor:
        cos, sin = cos_sin[:, None].chunk(2, -1)
        sin, turned = -sin if backwards else sin, cos_sin.shape[1]
        rest, pairs = x.unflatten(1, (-1, head_dim)).split([head_dim - turned, turned], -1)
        a, b = pairs[..., ::2], pairs[..., 1::2]
        pairs = torch.stack([a * cos - b * sin, b * cos + a * sin], -1).flatten(2).to(x.dtype)
        return torch.cat([rest, pairs], -1).flatten(1)

    def round_fp8(self, x: Tensor, columns: int) -> Tensor:
        return torch.cat([_rounded(x[:, :columns], FP8), x[:, columns:]], 1)

    def round_fp4(self, x: Tensor, head_dim: int) -> Tensor:
        heads = reduce(_butterfly, range(head_dim.bit_length() - 1), x.float().unflatten(1, (-1, head_dim)))
        return _rounded(heads * head_dim**-0.5, FP4).flatten(1)

    def pool(self, x: Tensor, ring: Cache, rows: Rows[Any], ratio: int) -> Tensor:
        assert isinstance(ring.spec, Ring)
        self.layout.keep(ring, x)
        [store], width, pooled = ring.stores, x.shape[1] // 2 * ratio // ring.spec.span, []
        for cells in self.layout.latest(store, ring.spec.span).split(PIECE_ROWS):
            values, scores = (
                torch.cat([half[:, :-ratio, :width], half[:, -ratio:, -width:]], 1)
                for half in store.flatten(0, 1)[cells].chunk(2, -1)
            )
            pooled.append((scores.masked_fill(cells[..., None] < 0, -torch.inf).softmax(1) * values).sum(1))
        return torch.cat(pooled) * ((self.layout.positions[:, None] + 1) % ratio == 0)

    def store_pooled(self, cache: Cache, x: Tensor, rows: Rows[Any]) -> None:
        self.layout.keep(cache, x)

    def select(self, queries: Tensor, weights: Tensor, keys: Cache, rows: Rows[Any], count: int) -> Tensor:
        """Unlike a backend's, it names cells of the row's `Piece`, and fills up with ones that are hidden."""
        [store], chosen = keys.stores, []
        for piece in self.layout.pieces(store):
            shape = (*piece.ages.shape[:2], weights.shape[1], -1)
            heads = queries[piece.rows].to(store.dtype).reshape(shape)
            dots = torch.einsum("bqhd,bkd->bqhk", heads, store[:, piece.cells]).relu()
            scores = (dots * weights[piece.rows].reshape(shape)).sum(2, dtype=torch.float32)
            scores = scores.masked_fill(~self._finished(keys, piece), -torch.inf).flatten(0, 1)
            best = scores.argsort(dim=1, descending=True, stable=True)[:, :count]
            chosen.append(torch.cat([best, best[:, :1].expand(-1, count - best.shape[1])], 1))
        return torch.cat(chosen)

    def latent_attention(
        self, queries: Tensor, sinks: Tensor, latent_kv: LatentKV, rows: Rows[Any], scale: float
    ) -> Tensor:
        if latent_kv.ring:
            self.layout.keep(latent_kv.ring, latent_kv.latest)
        caches = [cache for cache in (latent_kv.ring, latent_kv.pooled) if cache]
        heads, attended = queries.unflatten(1, (len(sinks), -1)), []
        for pieces in zip(*(self.layout.pieces(cache.stores[0]) for cache in caches), strict=True):
            parts = [self._seen(*pair, latent_kv.chosen) for pair in zip(caches, pieces, strict=True)]
            attended.append(attend(heads[pieces[0].rows], parts, scale, sinks))
        return torch.cat(attended)

    def _seen(self, cache: Cache, piece: Piece, chosen: Tensor | None) -> Seen:
        latents = cache.stores[0][:, piece.cells, None]
        if isinstance(cache.spec, Ring):
            return Seen(latents, latents, (piece.ages >= 0) & (piece.ages < cache.spec.span))
        mask = self._finished(cache, piece)
        if chosen is not None:
            mask &= torch.zeros_like(mask).scatter_(2, chosen[piece.rows].unflatten(0, mask.shape[:2]), True)
        return Seen(latents, latents, mask)

    def _finished(self, cache: Cache, piece: Piece) -> Tensor:
        """Whether each cell holds a group that the row sees."""
        spec, ages = cache.spec, piece.ages
        assert isinstance(spec, Pooled)
        lengths = self.layout.positions[piece.rows].view(*ages.shape[:2], 1) + 1
        seen = (ages >= 0) & ((lengths - ages) % spec.ratio == 0)
        return seen & (ages < spec.reach * spec.ratio) if spec.reach else seen
