"""What the decode loop counts, for one request or for many."""

from collections import Counter
from dataclasses import dataclass, field, fields
from typing import Any

from forerun.core.drafter import Draft


def _ratio(top: float, bottom: float) -> float:
    return top / bottom if bottom else 0.0


@dataclass
class Stats:
    """A *cycle* is a step that verifies an anchor and its draft. A reply's first token comes from prefill."""

    prefill_tokens: int = 0
    cached_tokens: int = 0
    """Prompt tokens that the prefix cache spared."""
    prefill_seconds: float = 0.0
    cycles: int = 0
    cycle_tokens: int = 0
    gen_seconds: float = 0.0
    """Wall clock from the first token to the last."""
    propose_seconds: float = 0.0
    verify_seconds: float = 0.0
    proposed_by: Counter[str] = field(default_factory=Counter)
    """Draft tokens that were given a row, by drafter."""
    accepted_by: Counter[str] = field(default_factory=Counter)
    draft_lengths: Counter[int] = field(default_factory=Counter)
    accepted_lengths: Counter[int] = field(default_factory=Counter)

    def count_cycle(self, draft: Draft, accepted: int, tokens: int) -> None:
        self.cycles += 1
        self.cycle_tokens += tokens
        self.draft_lengths[len(draft.tokens)] += 1
        self.accepted_lengths[accepted] += 1
        if draft.tokens:
            self.proposed_by[draft.source] += len(draft.tokens)
            self.accepted_by[draft.source] += accepted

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
    def prefill_tps(self) -> float:
        return _ratio(self.prefill_tokens, self.prefill_seconds)

    @property
    def gen_tps(self) -> float:
        return _ratio(self.cycle_tokens, self.gen_seconds)

    def as_dict(self) -> dict[str, Any]:
        """Ready for JSON."""
        return {
            "cycles": self.cycles,
            "proposed": self.proposed,
            "accepted_draft": self.accepted_draft,
            "tokens_per_cycle": self.tokens_per_cycle,
            "prefill_tokens": self.prefill_tokens,
            "cached_tokens": self.cached_tokens,
            "propose_ms": 1000 * self.propose_seconds,
            "verify_ms": 1000 * self.verify_seconds,
            "drafters": {
                name: {"proposed": count, "accepted": self.accepted_by[name]}
                for name, count in self.proposed_by.items()
            },
            "draft_len_hist": {str(length): count for length, count in sorted(self.draft_lengths.items())},
            "accepted_len_hist": {
                str(length): count for length, count in sorted(self.accepted_lengths.items())
            },
        }
