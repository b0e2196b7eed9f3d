"""What the decode loop counts, for one request or for many."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from forerun.contracts.policy import LOW_ROWS, Rollback
from forerun.contracts.scheduler import Verdict


def _ratio(top: float, bottom: float) -> float:
    return top / bottom if bottom else 0.0


def _depth(parents: Sequence[int]) -> int:
    depths = [0]  # the anchor's, and then each guess's
    for parent in parents:
        depths.append(depths[1 + parent] + 1)
    return max(depths)


def _histogram(counts: Counter[int]) -> dict[str, int]:
    return {str(length): count for length, count in sorted(counts.items())}


@dataclass
class Stats:
    """A *cycle* is a step that verifies an anchor and its draft. A reply's first token comes from prefill."""

    prefill_tokens: int = 0
    cached_tokens: int = 0
    """Prompt tokens that the prefix cache spared."""
    prefill_seconds: float = 0.0
    cycles: int = 0
    cycle_tokens: int = 0
    late_tokens: int = 0
    """Drawn by steps that fed committed tokens again: after a replay, or after waiting for pages."""
    full: int = 0
    """Cycles whose whole draft was accepted, or a tree's as far as a leaf."""
    partial: int = 0
    miss_first: int = 0
    no_draft: int = 0
    """Cycles without a draft: paused ones too, but not tail skips."""
    scheduler_skips: int = 0
    tail_skips: int = 0
    tree_cycles: int = 0
    """Cycles whose verified guesses branched."""
    branch_cycles: int = 0
    """Those of them that accepted a guess which was not the first choice among its siblings."""
    gen_seconds: float = 0.0
    """Wall clock from the first token to the last."""
    propose_seconds: float = 0.0
    verify_seconds: float = 0.0
    extra_seconds: float = 0.0
    """Proposing, and what the drafts' rows added to the steps."""
    saved_seconds: float = 0.0
    """A plain step for each accepted draft."""
    proposed_by: Counter[str] = field(default_factory=Counter)
    """Draft tokens that were given a row, by drafter."""
    accepted_by: Counter[str] = field(default_factory=Counter)
    draft_lengths: Counter[int] = field(default_factory=Counter)
    draft_depths: Counter[int] = field(default_factory=Counter)
    """Of the longest path that was verified."""
    accepted_lengths: Counter[int] = field(default_factory=Counter)
    restored: Counter[int] = field(default_factory=Counter)
    """A recurrent model's fast rollbacks, by the rows accepted, the anchor included."""
    replayed: Counter[int] = field(default_factory=Counter)

    def count_cycle(self, verdict: Verdict, tokens: int, rollback: Rollback | None = None) -> None:
        (draft, length, skipped), path, accepted = verdict.proposal, verdict.path, verdict.accepted
        parents = draft.parent_of_each[:length]
        self.cycles += 1
        self.cycle_tokens += tokens
        self.draft_lengths[length] += 1
        is_tree = draft.is_tree(length)
        self.draft_depths[_depth(parents) if is_tree else length] += 1
        self.accepted_lengths[accepted] += 1
        self.propose_seconds += verdict.propose_seconds
        self.verify_seconds += verdict.verify_seconds
        self.extra_seconds += verdict.extra_seconds if length else verdict.propose_seconds
        if skipped == "tail":
            self.tail_skips += 1
        elif not length:
            self.no_draft += 1
            self.scheduler_skips += skipped == "pause"
        elif path and path[-1] not in parents:
            self.full += 1
        elif accepted:
            self.partial += 1
        else:
            self.miss_first += 1
        if not length:
            return
        self.saved_seconds += verdict.saved_seconds
        if rollback:
            (self.restored if rollback.is_fast(1 + accepted) else self.replayed)[1 + accepted] += 1
        if is_tree:
            self.tree_cycles += 1
            self.branch_cycles += any(parents.index(parents[guess]) < guess for guess in path)
        sources, right = draft.sources[:length], [draft.sources[guess] for guess in path]
        for source in dict.fromkeys(sources):
            self.proposed_by[source] += sources.count(source)
            self.accepted_by[source] += right.count(source)

    def add(self, other: "Stats") -> None:
        for name in (entry.name for entry in fields(self)):
            setattr(self, name, getattr(self, name) + getattr(other, name))

    @property
    def proposed(self) -> int:
        return self.proposed_by.total()

    @property
    def accepted_draft(self) -> int:
        return self.accepted_by.total()

    @property
    def tokens_per_cycle(self) -> float:
        """Accepted drafts, and the target's own token after them."""
        return _ratio(self.cycle_tokens, self.cycles)

    @property
    def accept_rate(self) -> float:
        """In percent."""
        return 100 * _ratio(self.accepted_draft, self.proposed)

    @property
    def avg_accept(self) -> float:
        """As ds4 counts: without the target's own token, and without the tail skips."""
        return _ratio(self.accepted_draft, self.cycles - self.tail_skips)

    @property
    def net_saved_seconds(self) -> float:
        return self.saved_seconds - self.extra_seconds

    @property
    def prefill_tps(self) -> float:
        return _ratio(self.prefill_tokens, self.prefill_seconds)

    @property
    def gen_tps(self) -> float:
        return _ratio(self.cycle_tokens + self.late_tokens, self.gen_seconds)

    @property
    def rollbacks(self) -> dict[str, Any]:
        """Under lucebox's names. Its fallback follows a failed restore, and ours cannot fail."""
        low = sum(count for rows, count in self.restored.items() if rows < LOW_ROWS)
        return {
            "fast_low": low,
            "fast_high": self.restored.total() - low,
            "legacy_replay": self.replayed.total(),
            "failed_fallback": 0,
            "accept_hist": _histogram(self.restored + self.replayed),
        }

    def as_dict(self) -> dict[str, Any]:
        """Ready for JSON."""
        plain = (
            "cycles proposed accepted_draft tokens_per_cycle accept_rate avg_accept full partial miss_first "
            "no_draft scheduler_skips tail_skips tree_cycles branch_cycles prefill_tokens cached_tokens"
        )
        times = "propose", "verify", "extra", "saved", "net_saved"
        return {
            **{name: getattr(self, name) for name in plain.split()},
            **{f"{name}_ms": 1000 * getattr(self, f"{name}_seconds") for name in times},
            "drafters": {
                name: {"proposed": count, "accepted": self.accepted_by[name]}
                for name, count in self.proposed_by.items()
            },
            "draft_len_hist": _histogram(self.draft_lengths),
            "accepted_len_hist": _histogram(self.accepted_lengths),
            **({"rollback": self.rollbacks} if self.restored or self.replayed else {}),
        }
