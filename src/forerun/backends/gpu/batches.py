"""Jobs that share a launch."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import triton.language as tl

from forerun.backends.common import pytree
from forerun.backends.gpu.kernels.jobs import Job
from forerun.backends.gpu.memory import Buffer
from forerun.backends.gpu.tensor import Length

MOST_JOBS = 12


def kinds_of(records: Any) -> list[str]:
    """Of the expressions and targets within, each once."""
    words = (getattr(leaf, "value", None) for leaf in pytree.leaves(records))
    return [*dict.fromkeys(word for word in words if isinstance(word, str))]


def warps_for(values: int) -> int:
    return min(max(values // 256, 4), 16)


class Member(NamedTuple):
    job: Job
    length: Length
    norm_warps: int
    """A norm's sum depends on the warps of its launch, so they are never left to its neighbours."""
    reads: frozenset[Buffer]
    writes: frozenset[Buffer]


class Batch:
    def __init__(self, members: Iterable[Member] = ()) -> None:
        self.members = [*members]

    @property
    def norm_warps(self) -> int:
        return max((member.norm_warps for member in self.members), default=0)

    @property
    def warps(self) -> int:
        return self.norm_warps or max(
            warps_for(job.lines.value * job.lanes.value) for job, *_ in self.members
        )

    @property
    def writes(self) -> set[Buffer]:
        return {buffer for member in self.members for buffer in member.writes}

    @property
    def pieces(self) -> int:
        return sum(member.job.pieces.value for member in self.members)

    @property
    def label(self) -> str:
        kinds = kinds_of([member.job for member in self.members])
        return "+".join(kind for kind in kinds if kind not in ("read", "keep")) or "copy"

    def jobs(self) -> tuple[Job, ...]:
        """Each with the number of its first piece."""
        jobs, first = [], 0
        for job, *_ in self.members:
            jobs.append(job._replace(first=tl.constexpr(first)))
            first += job.pieces.value
        return tuple(jobs)

    def precedes(self, other: Member) -> bool:
        """Whether the other one has to be in a later launch."""
        return any(own.writes & other.reads or own.reads & other.writes for own in self.members)

    def admits(self, other: Member) -> bool:
        alike = not other.norm_warps or self.norm_warps in (0, other.norm_warps)
        return len(self.members) < MOST_JOBS and alike and not self.precedes(other)
