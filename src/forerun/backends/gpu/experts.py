"""The ops of mixtures of experts for the GPU."""

from collections.abc import Sequence
from dataclasses import replace

import torch
import triton.language as tl

from forerun.backends.common.memory import power_of_two
from forerun.backends.gpu import meter
from forerun.backends.gpu.kernels import experts as kernels
from forerun.backends.gpu.kernels import rowwise
from forerun.backends.gpu.kernels.common import Read, fixed_all
from forerun.backends.gpu.kernels.products import Staged
from forerun.backends.gpu.memory import Place, total_bytes
from forerun.backends.gpu.recorder import Recorder
from forerun.backends.gpu.schedule import Folds, Grid
from forerun.backends.gpu.tensor import Length, Tensor
from forerun.backends.gpu.weights import PackedBank, PackedMatrix
from forerun.contracts.ops import NO_AFFINES, SILU, Activation, Affine, Choice, Routing

ROUTED_A_WARP, COUNTED_A_WARP = 1 << 13, 1 << 18
"""Pairs of an expert and a choice. A thread's share of them is unrolled, so this bounds compile time."""
MOST_WARPS = 16


def _most_bands(members: int, copies: int) -> int:
    return min(members, copies + members // int(kernels.BAND.value))


class ExpertRecorder(Recorder):
    def route(
        self, logits: Tensor, routing: Routing, bias: Tensor | None = None, fixed: Tensor | None = None
    ) -> Choice[Tensor]:
        length, used = logits.length, routing.used
        sizes = logits.width, power_of_two(logits.width), used, power_of_two(used)
        scoring = routing.scores, routing.normalised, float(routing.scale)
        router = kernels.Router(*fixed_all(*sizes, *scoring, bias is not None, fixed is not None))
        choice = Choice(Tensor.new(length, used, torch.int32), Tensor.new(length, used))
        inputs = self._inlined(logits), bias and bias.node.at, fixed and self.schedule.read(fixed)
        arguments = router, *inputs, choice.experts.node, choice.shares.node, length.place
        warps = min(max(power_of_two(logits.width) * power_of_two(used) // ROUTED_A_WARP, 1), MOST_WARPS)
        self.schedule.launch(kernels.route, arguments, length, lambda rows: ((rows,), {"num_warps": warps}))
        return choice

    def experts(
        self,
        x: Tensor,
        bank: PackedBank,
        choice: Choice[Tensor],
        activation: Activation = SILU,
        affines: Sequence[Affine] = NO_AFFINES,
    ) -> Tensor:
        (inputs, down), length, used = bank, x.length, choice.experts.width
        first = self._tuning.filling_segment(
            self._card, used * inputs.outputs, inputs.blocks, self._tuning.expert_programs
        )
        second = self._tuning.filling_segment(self._card, used * down.outputs, down.blocks)
        staged, finish = self._staged(x, first)
        choice = choice._replace(experts=self.schedule.stored(choice.experts))
        bands = self._bands(choice.experts, length, inputs.copies)
        hidden = finish(self._with_experts(staged, inputs, bands, choice.experts, length, second=False))
        gate, up = (
            self._affine(hidden.columns(start, down.columns), affine, choice.experts, inputs.outputs)
            for start, affine in zip(inputs.starts, affines, strict=False)
        )
        staged = self.schedule.stage(self.glu(gate, up, activation), second, Folds(used, inputs.outputs))
        results = self._with_experts(staged, down, bands, choice.experts, length, second=True)
        results = self._affine(results, affines[2], choice.experts, down.outputs)
        node = rowwise.Mix(
            results.node,
            self.schedule.read(choice.shares),
            *fixed_all(used, x.width, down.outputs, power_of_two(used)),
        )
        return Tensor(node, length, x.width)

    def _affine(self, x: Tensor, affine: Affine, chosen: Tensor, pitch: int) -> Tensor:
        """It stays an expression, since its reader goes on from one member's columns to the next's."""
        for kind, table in zip(("multiply", "add"), affine, strict=True):
            if table is not None:
                terms = rowwise.OfExpert(
                    table.node, self.schedule.read(chosen), *fixed_all(pitch, table.width == 1)
                )
                x = replace(x, node=rowwise.Pair(x.node, terms, tl.constexpr(kind)))
        return x

    def _bands(self, chosen: Tensor, length: Length, copies: int) -> kernels.Bands:
        most = _most_bands(length.capacity * chosen.width, copies)
        bands = kernels.Bands(
            *(Place.new(size, torch.int32) for size in (1, most, most * kernels.BAND.value))
        )

        def shape(rows: int) -> Grid:
            members, experts = power_of_two(max(rows * chosen.width, 128)), power_of_two(max(copies, 64))
            warps = min(max(members * experts // COUNTED_A_WARP, 4), MOST_WARPS)
            return (copies,) * (rows > 1), {
                "USED": chosen.width,
                "EXPERTS": experts,
                "MEMBERS": members,
                "num_warps": warps,
            }

        self.schedule.launch(
            kernels.make_bands, (self.schedule.read(chosen), bands, length.place), length, shape
        )
        return bands

    def _with_experts(
        self,
        x: Staged,
        matrix: PackedMatrix,
        bands: kernels.Bands,
        chosen: Tensor,
        length: Length,
        second: bool,
    ) -> Tensor:
        """Each row has its members' results side by side."""
        tiling, used = self._tuning.expert_tiling(self._card, matrix.bits), chosen.width
        segments, width = -(-matrix.blocks // x.segment), used * matrix.outputs
        gap = length.capacity * width
        sums = Read(Place.new(segments * gap), width, gap, tl.constexpr(segments))
        constants = self._tuning.product_options(tiling, matrix.bits, experts=True)
        constants |= {"SHARED": 1 if second else used, "SECOND": second}

        def shape(rows: int) -> Grid:
            count = used if rows == 1 else _most_bands(rows * used, matrix.copies)
            return (matrix.outputs // tiling.outputs, segments, count), constants | {"ALONE": rows == 1}

        arguments = (
            tuple(matrix.slabs),
            x,
            Read(sums.at, matrix.outputs, gap),
            bands,
            chosen.node.at,
            length.place,
        )
        read = meter.for_experts(
            f"experts {matrix.label}", total_bytes(matrix.buffers), used / matrix.copies, length
        )
        self.schedule.launch(kernels.expert_product, arguments, length, shape, read)
        return Tensor(sums, length, width)
