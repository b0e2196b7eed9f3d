"""The ops of dense models. Each computes nothing, and returns an expression or adds launches."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from math import inf
from typing import Any, TypeVar

import torch
import triton.language as tl

from forerun.backends.common import pytree
from forerun.backends.common.memory import power_of_two, round_up
from forerun.backends.gpu import meter
from forerun.backends.gpu.batches import kinds_of
from forerun.backends.gpu.kernels import products, rowwise, sampling
from forerun.backends.gpu.kernels.common import LateNorm, Read, fixed_all
from forerun.backends.gpu.kernels.jobs import THIN_OUTPUTS, Scatter, Thin
from forerun.backends.gpu.memory import Place, total_bytes
from forerun.backends.gpu.schedule import Grid, Schedule
from forerun.backends.gpu.tensor import Length, Tensor
from forerun.backends.gpu.tuning import Card, Tuning
from forerun.backends.gpu.weights import FLOATS, PackedMatrix
from forerun.contracts.batch import MAX_TOP_LOGPROBS, Drawn, Draws, Rows
from forerun.contracts.ops import SILU, Activation

LARGEST_EXPRESSION = 96
"""In leaves. An operand beyond this is written to memory, which bounds compile time and repeated work."""

THIN_PIECE = 512

T = TypeVar("T")


class Recorder:
    def __init__(self, card: Card, tuning: Tuning) -> None:
        self.schedule = Schedule()
        self._card, self._tuning = card, tuning
        self._shared: dict[Hashable, Any] = {}
        self._taken: dict[Tensor, rowwise.Take] = {}
        """Rows of constants. A sum reads the constant itself, and so need not wait for their copy."""

    def _once(self, key: Hashable, make: Callable[[], T]) -> T:
        """For what all layers derive from the same rows."""
        if key not in self._shared:
            self._shared[key] = make()
        made: T = self._shared[key]
        return made

    def _operand(self, x: Tensor, fits: bool = True) -> Tensor:
        """`fits` says whether any norm within `x` suits the tile that it would be computed in."""
        small = len(pytree.leaves(self.schedule.resolve(x.node))) <= LARGEST_EXPRESSION
        return x if small and (fits or not x.group) else self.schedule.stored(x)

    def _repeated(self, x: Tensor) -> Tensor:
        """An operand that is evaluated several times."""
        node = self.schedule.resolve(x.node)
        return replace(x, node=node) if isinstance(node, Read | LateNorm) else self.schedule.stored(x)

    def _inlined(self, x: Tensor) -> Any:
        """For a kernel that evaluates it in tiles of its own."""
        return self.schedule.resolve(self._operand(x, fits=False).node)

    def _map(self, kind: str, x: Tensor) -> Tensor:
        x = self._operand(x)
        return replace(x, node=rowwise.Map(x.node, tl.constexpr(kind)))

    def _pair(self, kind: str, x: Tensor, y: Tensor) -> Tensor:
        assert x.width == y.width
        x = self._operand(x)
        y = self._operand(y, x.group in (0, y.group))
        return replace(x, node=rowwise.Pair(x.node, y.node, tl.constexpr(kind)), group=x.group or y.group)

    def embed(self, table: PackedMatrix, ids: Tensor) -> Tensor:
        (slab,) = table.slabs
        return self.schedule.copy(
            Tensor(rowwise.Embed(slab, self.schedule.read(ids).at), ids.length, table.columns)
        )

    def take(self, x: Tensor, rows: Tensor) -> Tensor:
        out = self.gather(x, rows)
        if isinstance(x.node, Read) and x.node.at.buffer.memory is not None:
            self._taken[out] = rowwise.Take(x.node, self.schedule.read(rows).at)
        return out

    def gather(self, x: Tensor, rows: Tensor) -> Tensor:
        taken = rowwise.Take(self.schedule.resolve(x.node), self.schedule.read(rows).at)
        return self.schedule.copy(replace(x, node=taken, length=rows.length))

    def scatter(self, buffer: Tensor, x: Tensor, rows: Tensor | None = None) -> None:
        assert x.width == buffer.width
        at, stride = buffer.node.at, buffer.node.stride
        places = rows and self.schedule.read(rows).at
        self.schedule.overwrite(
            x, Scatter(at, stride, stride, places, tl.constexpr(1)) if places else buffer.node
        )

    def concat(self, parts: Sequence[Tensor]) -> Tensor:
        out, start = Tensor.new(parts[0].length, sum(part.width for part in parts)), 0
        for part in parts:
            self.schedule.write(part, out.columns(start, part.width).node)
            start += part.width
        return out

    def pick(self, x: Tensor, columns: Tensor) -> Tensor:
        return Tensor(rowwise.Pick(self._inlined(x), columns.node.at), x.length, columns.length.capacity)

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        return self._pair("add", x, replace(y, node=self._taken[y]) if y in self._taken else y)

    def residual(self, x: Tensor, branch: Tensor, scale: Tensor | None = None) -> Tensor:
        """Whoever first computes the sum also writes it out, so that expressions do not grow by the layer."""
        total = self._pair("add", branch, self._operand(x, fits=False))
        total = total if scale is None else self.multiply(total, scale)
        return replace(total, node=rowwise.Keep(total.node, Tensor.new(x.length, x.width).node))

    def scale(self, x: Tensor, factor: float) -> Tensor:
        x = self._operand(x)
        return replace(x, node=rowwise.Scale(x.node, tl.constexpr(float(factor))))

    def clip(self, x: Tensor, low: float, high: float) -> Tensor:
        x = self._operand(x)
        return replace(x, node=rowwise.Clip(x.node, *fixed_all(float(low), float(high))))

    def mix(self, x: Tensor, weights: Tensor, parts: int) -> Tensor:
        assert x.width % parts == weights.width % parts == 0
        x = self._repeated(x) if parts > 1 else self._operand(x, False)
        width, room = x.width // parts, power_of_two(parts) * (weights.width == parts)
        if room:
            factors = self._inlined(weights)
        else:
            factors = (self._repeated(weights) if parts > 1 else self._operand(weights, False)).node
        node = rowwise.Mix(x.node, factors, *fixed_all(parts, width, width, room))
        return Tensor(node, x.length, weights.width // parts * width)

    def multiply(self, x: Tensor, y: Tensor) -> Tensor:
        return self._pair("multiply", x, y)

    def sigmoid(self, x: Tensor) -> Tensor:
        return self._map("sigmoid", x)

    def tanh(self, x: Tensor) -> Tensor:
        return self._map("tanh", x)

    def gelu(self, x: Tensor) -> Tensor:
        return self._map("gelu", x)

    def glu(self, gate: Tensor, up: Tensor, activation: Activation = SILU) -> Tensor:
        if limit := activation.limit:
            gate, up = self.clip(gate, -inf, limit), self.clip(up, -limit, limit)
        pair = self._pair("swiglu", gate, up)
        if activation.is_silu:
            return pair
        curve = fixed_all(*map(float, (activation.slope, activation.cubic, activation.shift)))
        return replace(pair, node=rowwise.Glu(pair.node.x, pair.node.y, *curve))

    def center(self, x: Tensor) -> Tensor:
        x = self._operand(x, x.group == x.width)
        return replace(x, node=rowwise.Center(x.node, tl.constexpr(x.width)), group=x.width)

    def decay(self, x: Tensor, rates: Tensor) -> Tensor:
        return self._pair("decay", x, rates)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        assert x.width % weight.width == 0
        x = self._operand(x, x.group == weight.width)
        node = rowwise.Norm(x.node, weight.node.at, *fixed_all(float(eps), weight.width))
        return replace(x, node=node, group=weight.width)

    def rope(self, x: Tensor, cos_sin: Tensor, head_dim: int) -> Tensor:
        assert x.width % head_dim == 0 and cos_sin.width <= head_dim
        x = self._operand(x, x.group % head_dim == 0)
        return replace(
            x,
            node=rowwise.Rope(x.node, self.schedule.read(cos_sin), *fixed_all(head_dim, cos_sin.width // 2)),
        )

    def linear(self, x: Tensor, matrix: PackedMatrix, residual: Tensor | None = None) -> Tensor:
        (part,), normed = matrix.parts, isinstance(x.node, rowwise.Norm) and x.group == x.width
        thin = normed and part.kind in FLOATS and part.rows <= THIN_OUTPUTS.value
        (out,) = [self._thin(x, matrix)] if thin else self.linears(x, matrix)
        return out if residual is None else self.residual(residual, out)

    def _thin(self, x: Tensor, matrix: PackedMatrix) -> Tensor:
        """A norm commutes with a product. So no program needs the whole row, and this is just a job."""
        norm, pieces, outputs = x.node, -(-x.width // THIN_PIECE), THIN_OUTPUTS.value
        sums = Read(
            Place.new(x.length.capacity * pieces * outputs), pieces * outputs, outputs, tl.constexpr(pieces)
        )
        squares = Read(Place.new(x.length.capacity * pieces), pieces, 1, tl.constexpr(pieces))
        inner = replace(x, node=norm.x, group=0)
        if not {"norm", "center", "merged"}.isdisjoint(kinds_of(norm.x)):
            inner = self.schedule.stored(replace(x, node=norm.x))
        self.schedule.write_pieces(inner, Thin(sums, squares, matrix.slabs[0], norm.weight), THIN_PIECE)
        return Tensor(LateNorm(sums, squares, norm.eps, norm.group), x.length, matrix.parts[0].rows)

    def _staged(self, x: Tensor, segment: int) -> tuple[products.Staged, Callable[[Tensor], Tensor]]:
        """And what is then left to do to the product's result."""
        if weighted := self.schedule.stage_weighted(x, segment):
            rest = weighted.squares, x.node.eps, x.node.group
            return weighted.staged, lambda sums: replace(sums, node=LateNorm(sums.node, *rest))
        return self.schedule.stage(x, segment), lambda sums: sums

    def linears(self, x: Tensor, matrix: PackedMatrix) -> list[Tensor]:
        assert x.width == matrix.columns
        staged, finish = self._staged(
            x, self._tuning.segment(self._card, matrix.outputs, matrix.blocks, matrix.bits)
        )
        whole = finish(self._product(products.product, staged, [matrix], x.length))
        return [
            whole.columns(start, part.rows) for start, part in zip(matrix.starts, matrix.parts, strict=True)
        ]

    def _product(
        self, kernel: Any, x: products.Staged, matrices: Sequence[PackedMatrix], length: Length
    ) -> Tensor:
        """The matrices have one shape. Their results are side by side, each with its padding."""
        matrix, outputs = matrices[0], len(matrices) * matrices[0].outputs
        segments, gap = -(-matrix.blocks // x.segment), length.capacity * outputs
        sums = Read(Place.new(segments * gap), outputs, gap, tl.constexpr(segments))

        def shape(rows: int) -> Grid:
            tiling = self._tuning.tiling(self._card, rows, matrix.bits)
            grid = -(-rows // tiling.rows), outputs // tiling.outputs, segments
            return grid, self._tuning.product_options(tiling, matrix.bits, weights=outputs * matrix.columns)

        out = Read(sums.at, sums.stride, gap)  # without the count, which would only multiply the kernels
        arguments = tuple(slab for each in matrices for slab in each.slabs), x, out, length.place
        read = meter.once(f"linear {matrix.label}", len(matrices) * total_bytes(matrix.buffers), length)
        self.schedule.launch(kernel, arguments, length, shape, read)
        return Tensor(sums, length, outputs)

    def _cell(self, rows: Rows[Tensor]) -> rowwise.Cell:
        return rowwise.Cell(
            self.schedule.read(rows.slots).at,
            self.schedule.read(rows.cells).at,
            self.schedule.read(rows.pages),
        )

    def _indices(self, node: Any, like: Tensor) -> Place:
        place: Place = self.schedule.copy(Tensor(node, like.length, 1, torch.int32, flat=True)).node.at
        return place

    def sample(self, logits: Tensor, draws: Draws[Tensor], ids: Tensor | None = None) -> Drawn[Tensor]:
        length, width = logits.length, logits.width
        assert width <= sampling.LAST_COLUMN.value
        chunk = min(max(power_of_two(width // 256), 128), 1024)
        chunks = -(-width // chunk)
        summaries, listed = (
            2 * length.capacity * power_of_two(chunks),
            Place.new(length.capacity, torch.int32),
        )
        sampler = sampling.Sampler(
            self.schedule.read(logits),
            listed if ids is None else ids.node.at,
            Tensor.new(length, width).node,
            Tensor.new(
                length, max(width, 0 if ids is None else round_up(ids.bound, 2) // 2), torch.int64
            ).node,
            listed,
            Place.new(summaries, torch.int64),
            Place.new(summaries),
            length.place,
            *fixed_all(width, ids is not None, chunk, power_of_two(chunks)),
        )
        how: Draws[Read] = Draws._make(map(self.schedule.read, draws))
        drawn = Drawn(
            Tensor.new(length, 1, torch.int32, flat=True),
            Tensor.new(length, 1 + MAX_TOP_LOGPROBS),
            Tensor.new(length, MAX_TOP_LOGPROBS, torch.int32),
        )
        for kernel in sampling.score, sampling.sift:
            self.schedule.launch(kernel, (sampler, how), length, lambda rows: ((rows, chunks), {}))
        arguments = sampler, how, pytree.apply(lambda tensor: tensor.node, drawn)
        self.schedule.launch(sampling.draw, arguments, length, lambda rows: ((rows,), {}))
        return drawn
