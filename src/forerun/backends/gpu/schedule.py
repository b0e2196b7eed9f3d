"""A step's launches in order. Row-wise work is fused here.

An expression costs nothing until something needs it in memory. It then becomes one *job*, and jobs that do
not depend on each other share a launch. A job joins the last such launch if its inputs were ready by then.
Otherwise it joins the first of those that wait, and that are put off until a kernel needs their results.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import triton.language as tl

from forerun.backends.common import pytree
from forerun.backends.common.memory import power_of_two, round_up
from forerun.backends.gpu.batches import Batch, Member, kinds_of, warps_for
from forerun.backends.gpu.kernels.common import Read
from forerun.backends.gpu.kernels.jobs import Job, Scatter, Thin, Weighted, run_jobs
from forerun.backends.gpu.kernels.planes import Quantized
from forerun.backends.gpu.kernels.products import MAX_SEGMENTS, Staged
from forerun.backends.gpu.kernels.rings import RingRows
from forerun.backends.gpu.kernels.rowwise import Keep, Map, Norm
from forerun.backends.gpu.layout import BLOCK
from forerun.backends.gpu.memory import Buffer, Place
from forerun.backends.gpu.meter import Meter
from forerun.backends.gpu.tensor import Length, Tensor

PIECE = 1024
"""The columns of a job's program, where it has the choice."""
ROTATED_PIECE = 512
"""The same where heads are rotated, which takes many more instructions."""

MOST_ROW_TILE = 128
GROUPED = frozenset({"norm", "center", "round", "merged", "rotate"})
"""The kinds of expression that need a group of columns together."""

Grid = tuple[tuple[int, ...], dict[str, Any]]
"""A grid, and the constants and options that go with it. An empty grid skips the launch in that bucket."""


Target = Read | Scatter | Quantized | RingRows | Thin | Staged | Weighted


class Folds(NamedTuple):
    """A row is staged as a `number` of rows, which start `pitch` columns apart."""

    number: int = 1
    pitch: int = 0


WHOLE = Folds()


class Call(NamedTuple):
    kernel: Any
    arguments: tuple[Any, ...]
    lengths: list[Length]
    shape: Callable[[int], Grid]
    """For a bound on those lengths."""
    meter: Meter
    batch: Batch | None = None
    """If it is a launch of jobs."""

    @property
    def buffers(self) -> list[Buffer]:
        return buffers_of(self.arguments)


class Beside(NamedTuple):
    """A call on a second queue. It names no temporaries, and runs between two of the step's calls."""

    call: Call
    after: int
    """-1 for the start of the step."""
    before: int
    queue: Callable[[Any], tuple[Any, Any]]
    """Turns the call's start into one that forks it off, and one that waits for it."""


def buffers_of(records: Any) -> list[Buffer]:
    return [leaf.buffer for leaf in pytree.leaves(records) if isinstance(leaf, Place)]


def _is_mean(node: Any) -> bool:
    """Whether it is attention's result, perhaps gated, and so within F16's range."""
    if node.kind.value == "multiply":
        return node.y.kind.value == "sigmoid" and _is_mean(node.x)
    return _is_mean(node.x) if node.kind.value == "rotate" else bool(node.kind.value == "merged")


def _new_staged(x: Tensor, segment: int, folds: Folds) -> Staged:
    blocks, rows = -(-x.width // BLOCK), round_up(x.length.capacity, MOST_ROW_TILE) * folds.number
    halves, powers = Place.new(rows * blocks * BLOCK, torch.float16), Place.new(rows * MAX_SEGMENTS.value)
    return Staged(halves, powers, blocks, segment)


def call_of(batch: Batch) -> Call:
    pieces, options = batch.pieces, {"JOBS": len(batch.members), "num_warps": batch.warps}
    lengths = [member.length for member in batch.members]
    return Call(
        run_jobs, (batch.jobs(),), lengths, lambda rows: ((rows, pieces), options), Meter(batch.label), batch
    )


class Schedule:
    def __init__(self) -> None:
        self.calls: list[Call] = []
        self.besides: list[Beside] = []
        self.dispensable: tuple[Length, range] | None = None
        """The numbers of calls that a step of one row does without while that length is 0."""
        self._waiting: list[Batch] = []
        self._last, self._last_index = Batch(), -1
        self._written: dict[Buffer, int] = {}
        """By which call. A kernel writes only to caches, and to temporaries that it is the first to name."""
        self._named: dict[Buffer, int] = {}
        """The last kernel that takes it as an argument."""
        self._kept: set[Buffer] = set()
        self._scattered: set[Place] = set()
        self._staged: dict[Tensor, Staged] = {}
        """Whole rows with one power of two, which suit segments of any size."""
        self._weighted: dict[Tensor, tuple[Any, dict[int, Weighted]]] = {}
        """What a norm is taken of, and how it has been staged for each size of segment."""

    def launch(
        self,
        kernel: Any,
        arguments: tuple[Any, ...],
        length: Length,
        shape: Callable[[int], Grid],
        meter: Meter | None = None,
    ) -> None:
        buffers = buffers_of(arguments)
        while any(not batch.writes.isdisjoint(buffers) for batch in self._waiting):
            self._launch_batch()
        for buffer in buffers:
            self._named[buffer] = len(self.calls)
            if buffer.memory is None:
                self._written.setdefault(buffer, len(self.calls))
        self.calls.append(Call(kernel, arguments, [length], shape, meter or Meter(kernel.__name__)))

    def _launch_batch(self) -> None:
        self._last, self._last_index = self._waiting.pop(0), len(self.calls)
        self.calls.append(call_of(self._last))
        self._written |= dict.fromkeys(self._last.writes, self._last_index)

    def flush(self) -> None:
        while self._waiting:
            self._launch_batch()

    def seal(self) -> None:
        """No later job joins a launch that has been made."""
        self._last_index = -1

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

    def read(self, x: Tensor) -> Read:
        """Where those rows are."""
        node: Read = self.stored(x).node
        return node

    def copy(self, x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        out = Tensor.new(x.length, x.width, dtype or x.dtype, x.flat)
        self.write(x, out.node)
        return out

    def write(self, x: Tensor, out: Read | Scatter | Quantized | RingRows) -> None:
        group = x.group or min(power_of_two(x.width), PIECE)
        piece = BLOCK if "merged" in kinds_of(x.node) else PIECE  # each column reads all the splits
        if "rotate" in kinds_of(x.node):
            piece = min(piece, ROTATED_PIECE)
        lines = max(1, min(piece // power_of_two(group), power_of_two(x.width // group)))
        self._add(x, out, lines * group, group, lines, power_of_two(group))

    def overwrite(self, x: Tensor, out: Read | Scatter) -> None:
        """As `write`, to memory that jobs may have read: it waits for all of them."""
        self.flush()
        self._named[out.at.buffer] = len(self.calls) - 1
        self.write(x, out)

    def write_pieces(self, x: Tensor, out: Read | Thin, span: int) -> None:
        """As `write`, for a job that sums within pieces of `span` columns, a power of two."""
        self._add(replace(x, group=span), out, span, span, 1, span)

    def stage(self, x: Tensor, segment: int, folds: Folds = WHOLE) -> Staged:
        """For a product whose segments have this many blocks. A program takes a segment or a whole row."""
        if x in self._staged:
            return self._staged[x]._replace(segment=segment)
        mean = _is_mean(x.node) and x.group == power_of_two(x.group) and folds == WHOLE
        if x.group not in (0, x.width, power_of_two(x.group)) or ("merged" in kinds_of(x.node) and not mean):
            x = self.stored(x)
        out = _new_staged(x, segment, folds)
        span = BLOCK * (out.blocks if x.group and segment * BLOCK % x.group else segment)
        if mean:
            span = max(BLOCK * (segment if segment <= 2 else 1), x.group)
            halved = replace(x, node=Map(x.node, tl.constexpr("half")))
            self._add(halved, out, span, x.group, span // x.group, x.group)
        elif x.group in (0, x.width):
            self._add(x, out, span, x.group or span, 1, power_of_two(span), folds)
        else:
            self._add(x, out, span, x.group, power_of_two(span) // x.group, x.group)
        if span >= x.width:
            self._staged[x] = out
        return out

    def stage_weighted(self, x: Tensor, segment: int) -> Weighted | None:
        """As `stage`, if `x` is a norm of the whole row whose division can wait until after the product.

        Then no program needs more than a segment.
        """
        if not isinstance(x.node, Norm) or x.group != x.width or segment * BLOCK >= x.width:
            return None
        first = x not in self._weighted
        inner, made = self._weighted.setdefault(x, (self.resolve(x.node.x), {}))
        if not GROUPED.isdisjoint(kinds_of(inner)):
            return None
        if segment not in made:
            span, stride = segment * BLOCK, MAX_SEGMENTS.value
            squares = Place.new(x.length.capacity * stride)
            parts = Read(squares, stride, 1, tl.constexpr(-(-x.width // span)))
            made[segment] = out = Weighted(_new_staged(x, segment, WHOLE), parts, x.node.weight)
            value = replace(x, node=x.node.x if first else inner)
            warps = warps_for(power_of_two(BLOCK * next(iter(made))))  # so that all can share a launch
            self._add(value, out, span, span, 1, power_of_two(span), warps=warps)
        return made[segment]

    def _add(
        self,
        x: Tensor,
        out: Target,
        span: int,
        group: int,
        lines: int,
        lanes: int,
        folds: Folds = WHOLE,
        warps: int = 0,
    ) -> None:
        keeping: list[Buffer] = []
        value = self.resolve(x.node, keeping)
        fixed = x.width, *folds, span, group, lines, lanes, -(-x.width // span) * folds.number, 0
        job = Job(value, out, x.length.place, *map(tl.constexpr, fixed))
        self._kept.update(keeping)
        # A target's first two fields hold all that is written to.
        reads, writes = buffers_of([value, out[2:]]), keeping + buffers_of(out[:2])
        if isinstance(out, Scatter | Quantized):
            if out.at in self._scattered:  # the later rows must win
                reads.append(out.at.buffer)
            self._scattered.add(out.at)
        warps = warps or (warps_for(lines * lanes) if x.group else 0)
        self._place(Member(job, x.length, warps, frozenset(reads), frozenset(writes)))

    def _place(self, job: Member) -> None:
        earlier = [*map(self._written.get, job.reads), *map(self._named.get, job.writes)]
        ready = max((index for index in earlier if index is not None), default=-1) < self._last_index
        after = [
            index + batch.precedes(job)
            for index, batch in enumerate(self._waiting)
            if batch.precedes(job) or batch.writes & job.writes
        ]
        if ready and not after and self._last.admits(job):
            self._last.members.append(job)
            self.calls[self._last_index] = call_of(self._last)
            self._written |= dict.fromkeys(job.writes, self._last_index)
        elif batch := next(
            (each for each in self._waiting[max(after, default=0) :] if each.admits(job)), None
        ):
            batch.members.append(job)
        else:
            self._waiting.append(Batch([job]))
