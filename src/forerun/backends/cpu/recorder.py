"""The ops of dense models. Each computes nothing, and adds kernel calls to a list of phases."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import inf
from typing import Any, NamedTuple

import numpy as np

from forerun.backends.common.memory import round_up
from forerun.backends.cpu import calls
from forerun.backends.cpu.layout import LANES, STEP, TILE
from forerun.backends.cpu.memory import Buffer, Place
from forerun.backends.cpu.tensor import Length, Tensor
from forerun.backends.cpu.weights import PackedMatrix
from forerun.contracts.batch import MAX_TOP_LOGPROBS, Drawn, Draws, Rows
from forerun.contracts.ops import SILU, Activation

COMMON_KERNELS = (
    "attention.attend.16_16",
    "sampling.sample",
    "attention.gather",
    "pages.store_cells",
    "pages.keep_cells",
    "products.stage_int8",
    "rowwise.add",
    "rowwise.rms_norm",
    "rowwise.rope",
    "rowwise.swiglu",
    "rowwise.take",
)
"""What nearly every model needs beside its products. Others are compiled when a step first uses them."""


class Call(NamedTuple):
    kernel: str
    arguments: tuple[Any, ...]


@dataclass
class Phase:
    """Calls with no barrier between them. Only row-wise calls on the same rows can share one."""

    calls: list[Call]
    rows: Length | None


class Recorder:
    def __init__(self) -> None:
        self.phases: list[Phase] = []
        self.scratch_floats = 0

    def _alone(self, kernel: str, arguments: tuple[Any, ...]) -> None:
        self.phases.append(Phase([Call(kernel, arguments)], None))

    def _rowwise(self, kernel: str, rows: Length, arguments: tuple[Any, ...]) -> None:
        """For a kernel whose task `i` reads only row `i` of what the current phase writes."""
        if not self.phases or self.phases[-1].rows is not rows:
            self.phases.append(Phase([], rows))
        self.phases[-1].calls.append(Call(kernel, arguments))

    def _need_scratch(self, floats: int) -> None:
        self.scratch_floats = max(self.scratch_floats, floats)

    def _map(self, kernel: str, x: Tensor) -> Tensor:
        out = Tensor.new(x.length, x.width)
        self._rowwise(kernel, x.length, calls.Map(out.view, x.view))
        return out

    def _pair(self, kernel: str, x: Tensor, y: Tensor) -> Tensor:
        assert x.width == y.width
        out = Tensor.new(x.length, x.width)
        self._rowwise(kernel, x.length, calls.Pair(out.view, x.view, y.view))
        return out

    def probe(self, arguments: calls.Probe) -> tuple[()]:
        """Not one of `Ops`: only reads memory."""
        self._need_scratch(LANES)
        self._alone("probe.read", arguments)
        return ()

    def embed(self, table: PackedMatrix, ids: Tensor) -> Tensor:
        (slab,) = table.slabs
        out = Tensor.new(ids.length, table.columns)
        arguments = calls.Embed(out.view, ids.view, slab.weights)
        self._rowwise(f"products.embed.{slab.layout.kind}", ids.length, arguments)
        return out

    def take(self, x: Tensor, rows: Tensor) -> Tensor:
        out = replace(Tensor.new(rows.length, x.width, x.dtype), flat=x.flat)
        if x.length is rows.length:  # reads other rows of what may be the current phase
            self.phases.append(Phase([], rows.length))
        self._rowwise("rowwise.take", rows.length, calls.Take(out.view, x.view, rows.view))
        return out

    def gather(self, buffer: Tensor, rows: Tensor) -> Tensor:
        self.phases.append(Phase([], rows.length))  # a barrier, since any task may have written these rows
        return self.take(buffer, rows)

    def scatter(self, buffer: Tensor, x: Tensor, rows: Tensor | None = None) -> None:
        assert x.width == buffer.width
        self._alone("rowwise.scatter", calls.Scatter(x.view, buffer.view, optional(rows, x)))

    def concat(self, parts: Sequence[Tensor]) -> Tensor:
        out = Tensor.new(parts[0].length, sum(part.width for part in parts))
        start = 0
        for part in parts:
            self._rowwise(
                "rowwise.copy", out.length, calls.Copy(out.columns(start, part.width).view, part.view)
            )
            start += part.width
        return out

    def pick(self, x: Tensor, columns: Tensor) -> Tensor:
        out = Tensor.new(x.length, columns.length.capacity)
        self._rowwise("rowwise.pick", x.length, calls.Pick(out.view, x.view, columns.view))
        return out

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        return self._pair("rowwise.add", x, y)

    def multiply(self, x: Tensor, y: Tensor) -> Tensor:
        return self._pair("rowwise.multiply", x, y)

    def residual(self, x: Tensor, branch: Tensor, scale: Tensor | None = None) -> Tensor:
        total = self.add(x, branch)
        return total if scale is None else self.multiply(total, scale)

    def scale(self, x: Tensor, factor: float) -> Tensor:
        out = Tensor.new(x.length, x.width)
        self._rowwise("rowwise.scale", x.length, calls.Scale(out.view, x.view, float(factor)))
        return out

    def clip(self, x: Tensor, low: float, high: float) -> Tensor:
        out = Tensor.new(x.length, x.width)
        self._rowwise("rowwise.clip", x.length, calls.Clip(out.view, x.view, float(low), float(high)))
        return out

    def mix(self, x: Tensor, weights: Tensor, parts: int) -> Tensor:
        assert x.width % parts == weights.width % parts == 0
        out = Tensor.new(x.length, weights.width // parts * (x.width // parts))
        self._rowwise("rowwise.mix", x.length, calls.Mix(out.view, x.view, weights.view, parts))
        return out

    def sigmoid(self, x: Tensor) -> Tensor:
        return self._map("rowwise.sigmoid", x)

    def tanh(self, x: Tensor) -> Tensor:
        return self._map("rowwise.tanh", x)

    def gelu(self, x: Tensor) -> Tensor:
        return self._map("rowwise.gelu", x)

    def center(self, x: Tensor) -> Tensor:
        return self._map("rowwise.center", x)

    def glu(self, gate: Tensor, up: Tensor, activation: Activation = SILU) -> Tensor:
        if limit := activation.limit:
            gate, up = self.clip(gate, -inf, limit), self.clip(up, -limit, limit)
        if activation.is_silu:
            return self._pair("rowwise.swiglu", gate, up)
        out = Tensor.new(gate.length, gate.width)
        curve = map(float, (activation.slope, activation.cubic, activation.shift))
        self._rowwise("rowwise.glu", gate.length, calls.Glu(out.view, gate.view, up.view, *curve))
        return out

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        assert x.width % weight.width == 0
        out = Tensor.new(x.length, x.width)
        self._rowwise("rowwise.rms_norm", x.length, calls.Norm(out.view, x.view, weight.view, float(eps)))
        return out

    def rope(self, x: Tensor, cos_sin: Tensor, head_dim: int) -> Tensor:
        assert x.width % head_dim == 0 and cos_sin.width <= head_dim
        out = Tensor.new(x.length, x.width)
        self._rowwise("rowwise.rope", x.length, calls.Rope(out.view, x.view, cos_sin.view, head_dim))
        return out

    def linear(self, x: Tensor, matrix: PackedMatrix, residual: Tensor | None = None) -> Tensor:
        (out,) = self.linears(x, matrix)
        return out if residual is None else self.add(out, residual)

    def linears(self, x: Tensor, matrix: PackedMatrix) -> list[Tensor]:
        assert x.width == matrix.columns
        staged = {
            kind: self._stage(x, kind) for kind in sorted({slab.layout.staging for slab in matrix.slabs})
        }
        results = []
        for slab in matrix.slabs:
            layout, out = slab.layout, Tensor.new(x.length, slab.tiles * TILE)
            arguments = calls.Product(out.view, staged[layout.staging], slab.weights)
            self._alone(f"products.product.{layout.kind}", arguments)
            start = 0
            for part in slab.parts:
                results.append(out.columns(start, part.rows))
                start += round_up(part.rows, TILE)
        return results

    def _stage(self, x: Tensor, staging: str) -> Any:
        arguments = staging_for(x, staging, x.length.capacity)
        self._rowwise(f"products.stage_{staging}", x.length, arguments)
        return arguments.staged

    def sample(self, logits: Tensor, draws: Draws[Tensor], ids: Tensor | None = None) -> Drawn[Tensor]:
        length = logits.length
        drawn = Drawn(
            replace(Tensor.new(length, 1, np.int32), flat=True),
            Tensor.new(length, 1 + MAX_TOP_LOGPROBS),
            Tensor.new(length, MAX_TOP_LOGPROBS, np.int32),
        )
        self._need_scratch(2 * round_up(logits.width, LANES))
        names = logits.view._replace(width=0) if ids is None else ids.view._replace(width=ids.length.capacity)
        views = *(tensor.view for tensor in drawn), logits.view, names, *(tensor.view for tensor in draws)
        self._rowwise("sampling.sample", length, calls.Sample(*views))
        return drawn


def optional(tensor: Tensor | None, stand_in: Tensor) -> calls.View[Any]:
    """A kernel knows a missing tensor by its width of 0."""
    return stand_in.view._replace(width=0) if tensor is None else tensor.view


def staging_for(x: Tensor, staging: str, rows: int) -> calls.Stage:
    steps = -(-x.width // STEP)
    return calls.Stage(
        x.view, Place(Buffer((rows * steps + calls.AMX_ROWS) * calls.STEP_BYTES[staging])), steps
    )


def runs_of(rows: Rows[Tensor]) -> calls.Ints:
    assert isinstance(rows.runs, Tensor), "recurrent layers need the rows' runs"
    return rows.runs.view


def cells_of(rows: Rows[Tensor]) -> calls.Cells:
    paths = optional(rows.paths or None, rows.slots)
    return calls.Cells(rows.slots.view, rows.cells.view, rows.kv_lens.view, rows.pages.view, paths)
