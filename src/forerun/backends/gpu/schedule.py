"""A step's launches in order. Row-wise work is fused here.

An expression costs nothing until something needs it in memory. It then becomes one *job*, and jobs that do
not depend on each other share a launch.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import triton.language as tl

from forerun.backends.gpu.kernels import rowwise
from forerun.backends.gpu.kernels.common import Read
from forerun.backends.gpu.kernels.products import MAX_SEGMENTS, Staged
from forerun.backends.gpu.kernels.rowwise import Job, Keep, Scatter
from forerun.backends.gpu.layout import BLOCK
from forerun.backends.gpu.memory import Buffer, Place, power_of_two, round_up
from forerun.backends.gpu.meter import Meter
from forerun.backends.gpu.tensor import Length, Tensor
from forerun.core import tree

PIECE = 1024
"""The columns of a job's program, where it has the choice."""

MOST_JOBS = 12
MOST_ROW_TILE = 128

Shape = tuple[tuple[int, ...], dict[str, Any]]
"""A grid, and the constants and options that go with it."""


class Call(NamedTuple):
    kernel: Any
    arguments: tuple[Any, ...]
    lengths: list[Length]
    shape: Callable[[int], Shape]
    """For a bound on those lengths."""
    meter: Meter


def buffers_of(records: Any) -> list[Buffer]:
    return [leaf.buffer for leaf in tree.leaves(records) if isinstance(leaf, Place)]


def _meter(jobs: list[Job]) -> Meter:
    words = (getattr(leaf, "value", None) for leaf in tree.leaves(jobs))
    kinds = dict.fromkeys(word for word in words if isinstance(word, str) and word not in ("read", "keep"))
    return Meter("+".join(kinds) or "copy")


def _warps(job: Job) -> int:
    return int(min(max(job.lines.value * job.lanes.value // 256, 4), 16))


class Schedule:
    def __init__(self) -> None:
        self.calls: list[Call] = []
        self._jobs: list[Job] = []
        self._lengths: list[Length] = []
        self._writing: set[Buffer] = set()
        self._norm_warps = 0
        """A norm's sum depends on the warps of its launch, so they are never left to its neighbours."""
        self._kept: set[Buffer] = set()

    def launch(
        self,
        kernel: Any,
        arguments: tuple[Any, ...],
        length: Length,
        shape: Callable[[int], Shape],
        meter: Meter | None = None,
    ) -> None:
        self.flush()
        self.calls.append(Call(kernel, arguments, [length], shape, meter or Meter(kernel.__name__)))

    def flush(self) -> None:
        if self._jobs:
            pieces = sum(job.pieces.value for job in self._jobs)
            options = {"JOBS": len(self._jobs), "num_warps": self._norm_warps or max(map(_warps, self._jobs))}
            call = Call(
                rowwise.run_jobs,
                (tuple(self._jobs),),
                self._lengths,
                lambda rows: ((rows, pieces), options),
                _meter(self._jobs),
            )
            self.calls.append(call)
            self._jobs, self._lengths, self._writing, self._norm_warps = [], [], set(), 0

    def resolve(self, node: Any, keeping: list[Buffer] | None = None) -> Any:
        """Reads what has been kept by now. Other `Keep`s are dropped, or stay and are listed in `keeping`."""
        if isinstance(node, Keep):
            if node.copy.at.buffer in self._kept:
                return node.copy
            if keeping is None:
                return self.resolve(node.x)
            keeping.append(node.copy.at.buffer)
        operands = {name: self.resolve(getattr(node, name), keeping) for name in "xy" if name in node._fields}
        return node._replace(**operands)

    def stored(self, x: Tensor) -> Tensor:
        """The same values, as plain rows in memory."""
        node = self.resolve(x.node)
        if isinstance(node, Read) and node.parts.value == 1:
            return replace(x, node=node)
        if isinstance(x.node, Keep):
            self.write(replace(x, node=x.node.x), x.node.copy)
            self._kept.add(x.node.copy.at.buffer)
            return replace(x, node=x.node.copy)
        return self.copy(x)

    def copy(self, x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        out = Tensor.new(x.length, x.width, dtype or x.dtype, x.flat)
        self.write(x, out.node)
        return out

    def write(self, x: Tensor, out: Read | Scatter) -> None:
        group = x.group or min(power_of_two(x.width), PIECE)
        lines = max(1, min(PIECE // power_of_two(group), power_of_two(x.width // group)))
        self._add(x, out, lines * group, group, lines, power_of_two(group))

    def stage(self, x: Tensor, segment: int) -> Staged:
        """For a product whose segments have this many blocks. A program takes a segment or a whole row."""
        if x.group not in (0, x.width, power_of_two(x.group)):
            x = self.stored(x)
        blocks, rows = -(-x.width // BLOCK), round_up(x.length.capacity, MOST_ROW_TILE)
        halves, powers = Place.new(rows * blocks * BLOCK, torch.float16), Place.new(rows * MAX_SEGMENTS.value)
        out = Staged(halves, powers, blocks, segment)
        span = BLOCK * (blocks if x.group and segment * BLOCK % x.group else segment)
        if x.group in (0, x.width):
            self._add(x, out, span, x.group or span, 1, power_of_two(span))
        else:
            self._add(x, out, span, x.group, power_of_two(span) // x.group, x.group)
        return out

    def _add(
        self, x: Tensor, out: Read | Scatter | Staged, span: int, group: int, lines: int, lanes: int
    ) -> None:
        keeping: list[Buffer] = []
        value = self.resolve(x.node, keeping)
        fixed = x.width, span, group, lines, lanes, -(-x.width // span), 0
        job = Job(value, out, x.length.place, *map(tl.constexpr, fixed))
        reads = buffers_of([value, out.places] if isinstance(out, Scatter) else value)
        clashes = x.group and self._norm_warps not in (0, _warps(job))
        if clashes or len(self._jobs) == MOST_JOBS or self._writing.intersection(reads):
            self.flush()
        self._jobs.append(job._replace(first=tl.constexpr(sum(each.pieces.value for each in self._jobs))))
        self._lengths.append(x.length)
        self._writing.update(keeping, buffers_of(out[:2]))
        self._kept.update(keeping)
        self._norm_warps = _warps(job) if x.group else self._norm_warps
