"""Pages together with recurrent state, which can be neither trimmed nor shared.

So a rejected draft is undone through a log of the step's draft rows, or by feeding the accepted ones again;
and a cached prefix counts only as far as a *snapshot* of the state. A snapshot costs no copy: the sequence
leaves its state behind, and its next step writes to another.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

from forerun.cache.pages import PagePool, Slot
from forerun.contracts.batch import PAGE, Run
from forerun.contracts.policy import Rollback

Tokens = tuple[int, ...]


def snapshot_points(prompt: Sequence[int], turn_ends: Collection[int]) -> set[int]:
    """After the first turn, which is the system's, and after the last, which the reply follows."""
    ends = [place + 1 for place, token in enumerate(prompt[:-1]) if token in turn_ends]
    if not ends or ends[-1] < len(prompt) - PAGE:
        ends.append(len(prompt) - 1)
    return {ends[0], ends[-1]}


@dataclass
class _Track:
    """Where one slot's recurrent state is; `Run` gives the meanings."""

    source: int
    target: int
    log: int
    settled: int
    """Tokens that `source` covers."""
    kept: int = 0
    marks: set[int] = field(default_factory=set)
    faithful: bool = True
    """False once sure rows were fed and not committed, as by a benchmark or a step that failed."""


class RecurrentPool(PagePool):
    def __init__(
        self, pages: int, copy_page: Callable[[int, int], None], sequences: int, rollback: Rollback
    ) -> None:
        super().__init__(pages, copy_page)
        self.rollback, self._sequences = rollback, sequences
        self.snapshots: dict[Tokens, int] = {}
        """The state after each of these texts, least recently used first."""
        self._tracks: dict[Slot, _Track] = {}

    def open(self, tokens: Sequence[int], marks: Collection[int] = ()) -> Slot | None:
        """Snapshots are left at the `marks`, and where the text parts from one that was seen before."""
        if len(self._tracks) == self._sequences:
            return None
        cached = self.cached(tokens)
        usable = [key for key in self.snapshots if len(key) <= cached and tuple(tokens[: len(key)]) == key]
        nearest = max(usable, key=len, default=())
        slot = self._open(tokens, len(nearest))
        if slot is None:
            return None
        # The shortest is the system prompt's, which must outlast a long conversation for the next one.
        for key in (min(usable, key=len), nearest) if usable else ():
            self.snapshots[key] = self.snapshots.pop(key)
        log = min({*range(self._sequences)} - {track.log for track in self._tracks.values()})
        track = _Track(self.snapshots.get(nearest, -1), self._free_state(), log, len(nearest))
        if self.rollback.snapshots:
            ahead = {mark for mark in marks if mark > len(nearest)}
            known = max(mark for mark in {len(nearest), *ahead} if mark <= cached)
            track.marks = ahead | ({cached} if cached - known > PAGE else set())
        self._tracks[slot] = track
        return slot

    def stride(self, slot: Slot, count: int) -> int:
        return min([count, *(mark - slot.length for mark in self._tracks[slot].marks if mark > slot.length)])

    def run(self, slot: Slot, first: int, rows: int, sure: int) -> Run:
        """Note that the slot's next rows are being fed. The sure ones cannot be taken back."""
        track = self._tracks[slot]
        run = Run(first, rows, sure, track.source, track.target, track.log, track.kept)
        track.faithful &= track.settled + track.kept == slot.length
        track.source, track.settled, track.kept = track.target, slot.length + sure, 0
        return run

    def states(self, slot: Slot, ahead: bool) -> Run:
        """For rows that the device counts itself, and that `run` is told of later.

        `ahead`: it has not yet been told of the last step's.
        """
        track = self._tracks[slot]
        return Run(0, 0, 0, track.target if ahead else track.source, track.target, track.log, 0)

    def commit(self, slot: Slot, tokens: Sequence[int], length: int) -> None:
        """Accepted drafts that the log is not to bring in are left uncommitted, and so are fed again."""
        track = self._tracks[slot]
        accepted = length - track.settled
        track.kept = accepted if self.rollback.is_fast(1 + accepted) else 0
        track.faithful &= not track.kept or self.rollback.exact
        super().commit(slot, tokens, track.settled + track.kept)
        if track.settled in track.marks and self._snapshot(track, tokens):
            track.target = self._free_state()

    def spoil(self, slot: Slot) -> None:
        """A step broke off, so the slot's state must not become a snapshot."""
        self._tracks[slot].faithful = False

    def adopt(self, slot: Slot, length: int) -> int:
        """The state in which the caller is about to put a snapshot of the slot's first `length` tokens."""
        track = self._tracks[slot]
        track.source, track.settled = track.target, length
        return track.target

    def close(self, slot: Slot, tokens: Sequence[int]) -> None:
        track = self._tracks.pop(slot)
        if 0 < track.settled <= slot.length:
            self._snapshot(track, tokens)
        super().close(slot, tokens)

    def _snapshot(self, track: _Track, tokens: Sequence[int]) -> bool:
        key = tuple(tokens[: track.settled])
        if not track.faithful or track.source != track.target or key in self.snapshots:
            return False
        if len(self.snapshots) >= self.rollback.snapshots:
            read = {other.source for other in self._tracks.values()}
            oldest = next((key for key, state in self.snapshots.items() if state not in read), None)
            if oldest is None:
                return False
            del self.snapshots[oldest]
        self.snapshots[key] = track.source
        return True

    def _free_state(self) -> int:
        """The lowest, so that a backend which commits memory as it is touched keeps to a few."""
        used = {*self.snapshots.values(), *(track.target for track in self._tracks.values())}
        return next(state for state in range(self._sequences + self.rollback.snapshots) if state not in used)
