"""A step's launches in order. Row-wise work is fused here.

An expression costs nothing until something needs it in memory. It then becomes one *job*, and jobs that do
not depend on each other share a launch. A job joins the last such launch if its inputs were ready by then.
Otherwise it waits for the next, which is put off until a kernel needs one of its results.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import triton.language as tl

from forerun.backends.common import pytree
from forerun.backends.common.memory import power_of_two, round_up
from forerun.backends.gpu.kernels.common import Read
from forerun.backends.gpu.kernels.jobs import Job, RingRows, Scatter, Thin, run_jobs
from forerun.backends.gpu.kernels.planes import Quantized
from forerun.backends.gpu.kernels.products import MAX_SEGMENTS, Staged
from forerun.backends.gpu.kernels.rowwise import Keep, Map
from forerun.backends.gpu.layout import BLOCK
from forerun.backends.gpu.memory import Buffer, Place
from forerun.backends.gpu.meter import Meter
from forerun.backends.gpu.tensor import Length, Tensor

PIECE = 1024
"""The columns of a job's program, where it has the choice."""

THIN_PIECE = 512
MOST_JOBS = 12
MOST_ROW_TILE = 128

Grid = tuple[tuple[int, ...], dict[str, Any]]
"""A grid, and the constants and options that go with it. An empty grid skips the launch in that bucket."""


Target = Read | Scatter | Quantized | RingRows | Thin | Staged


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


def kinds_of(records: Any) -> list[str]:
    """Of the expressions and targets within, each once."""
    words = (getattr(leaf, "value", None) for leaf in pytree.leaves(records))
    return [*dict.fromkeys(word for word in words if isinstance(word, str))]


def _is_mean(node: Any) -> bool:
    """Whether it is attention's result, perhaps gated, and so within F16's range."""
    if node.kind.value == "multiply":
        return node.y.kind.value == "sigmoid" and _is_mean(node.x)
    return _is_mean(node.x) if node.kind.value == "rotate" else bool(node.kind.value == "merged")


def _meter(jobs: tuple[Job, ...]) -> Meter:
    return Meter("+".join(kind for kind in kinds_of(jobs) if kind not in ("read", "keep")) or "copy")


def _warps(job: Job) -> int:
    return int(min(max(job.lines.value * job.lanes.value // 256, 4), 16))


class _Batch(NamedTuple):
    """The jobs of one launch."""

    jobs: tuple[Job, ...] = ()
    lengths: tuple[Length, ...] = ()
    norm_warps: int = 0
    """A norm's sum depends on the warps of its launch, so they are never left to its neighbours."""

    def admits(self, norm_warps: int) -> bool:
        return len(self.jobs) < MOST_JOBS and (not norm_warps or self.norm_warps in (0, norm_warps))

    def plus(self, job: Job, length: Length, norm_warps: int) -> "_Batch":
        job = job._replace(first=tl.constexpr(sum(each.pieces.value for each in self.jobs)))
        return _Batch((*self.jobs, job), (*self.lengths, length), self.norm_warps or norm_warps)

    def call(self) -> Call:
        pieces = sum(job.pieces.value for job in self.jobs)
        options = {"JOBS": len(self.jobs), "num_warps": self.norm_warps or max(map(_warps, self.jobs))}
        return Call(
            run_jobs, (self.jobs,), [*self.lengths], lambda rows: ((rows, pieces), options), _meter(self.jobs)
        )


class Schedule:
    def __init__(self) -> None:
        self.calls: list[Call] = []
        self.besides: list[Beside] = []
        self._waiting = self._last = _Batch()
        self._last_index = -1
        self._writing: set[Buffer] = set()
        """By the waiting jobs."""
        self._written: dict[Buffer, int] = {}
        """By which call. A kernel writes only to caches, and to temporaries that it is the first to name."""
        self._named: dict[Buffer, int] = {}
        """The last kernel that takes it as an argument."""
        self._kept: set[Buffer] = set()
        self._scattered: set[Place] = set()
        self._staged: dict[Tensor, Staged] = {}
        """Whole rows with one power of two, which suit segments of any size."""

    def launch(
        self,
        kernel: Any,
        arguments: tuple[Any, ...],
        length: Length,
        shape: Callable[[int], Grid],
        meter: Meter | None = None,
    ) -> None:
        buffers = buffers_of(arguments)
        if self._writing.intersection(buffers):
            self.flush()
        for buffer in buffers:
            self._named[buffer] = len(self.calls)
            if buffer.memory is None:
                self._written.setdefault(buffer, len(self.calls))
        self.calls.append(Call(kernel, arguments, [length], shape, meter or Meter(kernel.__name__)))

    def flush(self) -> None:
        if self._waiting.jobs:
            self._last, self._last_index, self._waiting = self._waiting, len(self.calls), _Batch()
            self.calls.append(self._last.call())
            self._written |= dict.fromkeys(self._writing, self._last_index)
            self._writing = set()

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

    def copy(self, x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        out = Tensor.new(x.length, x.width, dtype or x.dtype, x.flat)
        self.write(x, out.node)
        return out

    def write(self, x: Tensor, out: Read | Scatter | Quantized | RingRows) -> None:
        group = x.group or min(power_of_two(x.width), PIECE)
        piece = BLOCK if "merged" in kinds_of(x.node) else PIECE  # each column reads all the splits
        lines = max(1, min(piece // power_of_two(group), power_of_two(x.width // group)))
        self._add(x, out, lines * group, group, lines, power_of_two(group))

    def overwrite(self, x: Tensor, out: Read | Scatter) -> None:
        """As `write`, to memory that jobs may have read: it waits for all of them."""
        self.flush()
        self._named[out.at.buffer] = len(self.calls) - 1
        self.write(x, out)

    def thin(self, x: Tensor, out: Thin) -> None:
        self._add(replace(x, group=THIN_PIECE), out, THIN_PIECE, THIN_PIECE, 1, THIN_PIECE)

    def stage(self, x: Tensor, segment: int, folds: Folds = WHOLE) -> Staged:
        """For a product whose segments have this many blocks. A program takes a segment or a whole row."""
        if x in self._staged:
            return self._staged[x]._replace(segment=segment)
        mean = _is_mean(x.node) and x.group == power_of_two(x.group) and folds == WHOLE
        if x.group not in (0, x.width, power_of_two(x.group)) or ("merged" in kinds_of(x.node) and not mean):
            x = self.stored(x)
        blocks, rows = -(-x.width // BLOCK), round_up(x.length.capacity, MOST_ROW_TILE) * folds.number
        halves, powers = Place.new(rows * blocks * BLOCK, torch.float16), Place.new(rows * MAX_SEGMENTS.value)
        out = Staged(halves, powers, blocks, segment)
        span = BLOCK * (blocks if x.group and segment * BLOCK % x.group else segment)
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

    def _add(
        self, x: Tensor, out: Target, span: int, group: int, lines: int, lanes: int, folds: Folds = WHOLE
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
        self._place(job, x.length, _warps(job) if x.group else 0, reads, writes)

    def _place(self, job: Job, length: Length, warps: int, reads: list[Buffer], writes: list[Buffer]) -> None:
        earlier = [*map(self._written.get, reads), *map(self._named.get, writes)]
        ready = max((index for index in earlier if index is not None), default=-1) < self._last_index
        if ready and self._last.admits(warps) and not self._writing.intersection(reads + writes):
            self._last = self._last.plus(job, length, warps)
            self.calls[self._last_index] = self._last.call()
            self._written |= dict.fromkeys(writes, self._last_index)
            return
        if self._writing.intersection(reads) or not self._waiting.admits(warps):
            self.flush()
        self._waiting = self._waiting.plus(job, length, warps)
        self._writing.update(writes)
