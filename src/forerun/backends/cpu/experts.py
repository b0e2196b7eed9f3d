"""The ops of mixtures of experts for the CPU."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from forerun.backends.common.memory import round_up
from forerun.backends.cpu import calls
from forerun.backends.cpu.layout import LANES, TILE
from forerun.backends.cpu.recorder import Recorder, optional, staging_for
from forerun.backends.cpu.tensor import Length, Tensor
from forerun.backends.cpu.weights import PackedBank, PackedExperts
from forerun.contracts.ops import NO_AFFINES, SILU, Activation, Affine, Choice, Routing


class _Sorted(NamedTuple):
    """As in `calls.Sort`."""

    places: Tensor
    pairs: Tensor
    groups: Tensor


class ExpertRecorder(Recorder):
    def route(
        self, logits: Tensor, routing: Routing, bias: Tensor | None = None, fixed: Tensor | None = None
    ) -> Choice[Tensor]:
        assert routing.used <= logits.width
        experts, shares = (Tensor.new(logits.length, routing.used, kind) for kind in (np.int32, np.float32))
        self._need_scratch(2 * (logits.width + LANES))
        inputs = logits.view, optional(bias, logits), optional(fixed, experts)
        rule = calls.SCORES.index(routing.scores), routing.normalised, float(routing.scale)
        self._rowwise("experts.route", logits.length, calls.Route(experts.view, shares.view, *inputs, *rule))
        return Choice(experts, shares)

    def experts(
        self,
        x: Tensor,
        bank: PackedBank,
        choice: Choice[Tensor],
        activation: Activation = SILU,
        affines: Sequence[Affine] = NO_AFFINES,
    ) -> Tensor:
        results, order = self._pairs(x, bank, choice.experts, activation, affines)
        out = Tensor.new(x.length, results.width)
        self._rowwise(
            "experts.combine",
            x.length,
            calls.Combine(out.view, results.view, order.places.view, choice.shares.view),
        )
        return out

    def each_expert(
        self,
        out: Tensor,
        x: Tensor,
        bank: PackedBank,
        chosen: Tensor,
        activation: Activation = SILU,
        affines: Sequence[Affine] = NO_AFFINES,
    ) -> None:
        """Not one of `Ops`. A row's results go side by side, evenly spaced. Negative experts are skipped."""
        results, order = self._pairs(x, bank, chosen, activation, affines)
        arguments = calls.Unsort(results.view, out.view, order.pairs.view, order.places.view)
        self._rowwise("experts.unsort", results.length, arguments)

    def _pairs(
        self, x: Tensor, bank: PackedBank, chosen: Tensor, activation: Activation, affines: Sequence[Affine]
    ) -> tuple[Tensor, _Sorted]:
        """Each pair's result."""
        order = _Sorted(
            Tensor.new(x.length, chosen.width, np.int32),
            Tensor.new(Length(x.length.capacity * chosen.width), 4, np.int32),
            Tensor.new(Length(bank.size), 3, np.int32),
        )
        self._need_scratch(bank.size)
        places, pairs, groups = (tensor.view for tensor in order)
        self._alone("experts.sort", calls.Sort(chosen.view, places, pairs, groups, bank.size))
        gate, up = self._products(x, bank.inputs, order, affines[:2])
        (results,) = self._products(self.glu(gate, up, activation), bank.down, order, affines[2:])
        return results, order

    def _products(
        self, x: Tensor, matrix: PackedExperts, order: _Sorted, affines: Sequence[Affine]
    ) -> list[Tensor]:
        """`x` has a line for each row, or for each pair."""
        assert x.width == matrix.columns
        pairs, staged, results = order.pairs.length, {}, []
        for staging in sorted({slab.layout.staging for slab in matrix.slabs}):
            staged[staging] = stage = staging_for(x, staging, pairs.capacity)
            arguments = calls.GroupStage(order.pairs.view, stage, x.length is not pairs)
            self._rowwise(f"experts.stage.{staging}", pairs, arguments)
        for slab in matrix.slabs:
            tiles, source = slab.tiles // matrix.size, staged[slab.layout.staging].staged
            out, start = Tensor.new(pairs, tiles * TILE), 0
            product = calls.GroupProduct(out.view, source, slab.weights, order.groups.view, tiles)
            self._alone(f"experts.product.{slab.layout.kind}", product)
            for part in slab.parts[: len(slab.parts) // matrix.size]:
                results.append(out.columns(start, part.rows))
                start += round_up(part.rows, TILE)
        experts = order.pairs.columns(3, 1)
        return [self._affine(y, affine, experts) for y, affine in zip(results, affines, strict=True)]

    def _affine(self, x: Tensor, affine: Affine, experts: Tensor) -> Tensor:
        x = x if affine.scales is None else self.mix(x, self.take(affine.scales, experts), 1)
        return x if affine.biases is None else self.add(x, self.take(affine.biases, experts))
