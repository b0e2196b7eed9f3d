"""The `threshold` scheduler, which is ds4's: cut a draft at the first low confidence, and pause at times.

It asks only the sequence's preferred drafter, and reads no clock unless a timing rule is turned on.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from forerun.contracts.drafter import Decoding, Draft, Drafter
from forerun.contracts.policy import Rules
from forerun.contracts.scheduler import Proposal, Room, Verdict

SHORT_ACCEPT = 2


@dataclass
class _Window:
    """The attempted cycles since the last review."""

    cycles: int = 0
    accepted: int = 0
    no_drafts: int = 0
    extra_seconds: float = 0.0
    saved_seconds: float = 0.0

    def add(self, verdict: Verdict) -> None:
        self.cycles += 1
        self.accepted += verdict.accepted
        self.no_drafts += not verdict.proposal.length
        self.extra_seconds += verdict.extra_seconds
        self.saved_seconds += verdict.saved_seconds

    def slow(self, rules: Rules) -> bool:
        limit = rules.max_ms_per_accept_milli
        return bool(limit and self.accepted) and 1e6 * self.extra_seconds > limit * self.accepted

    def unprofitable(self, rules: Rules) -> bool:
        limit = rules.max_extra_saved_ratio_milli
        return bool(limit and self.accepted) and 1000 * self.extra_seconds > limit * self.saved_seconds


@dataclass
class _History:
    pause: int = 0
    best: int = 0
    """The most drafts accepted in one cycle."""
    window: _Window = field(default_factory=_Window)


class ThresholdScheduler:
    def __init__(self) -> None:
        self._histories: dict[Decoding, _History] = defaultdict(_History)

    def rests(self) -> bool:
        return False  # pauses are each sequence's own

    def plan(self, sequences: Sequence[Decoding], room: Room) -> list[Proposal]:
        proposals = dict.fromkeys(sequences, Proposal(skipped="tail"))
        asking: dict[Drafter, dict[Decoding, int]] = defaultdict(dict)
        for sequence, limit in zip(sequences, room.limits, strict=True):
            rules, history = sequence.policy.rules, self._histories[sequence]
            if not limit or (
                rules.pauses and sequence.longest - len(sequence.tokens) < rules.tail_min_tokens
            ):
                continue
            if history.pause:
                history.pause -= 1
                proposals[sequence] = Proposal(skipped="pause")
            else:
                asking[sequence.drafters[0]][sequence] = limit
        spare = room.spare
        for drafter, limits in asking.items():
            drafts = drafter.propose(list(limits), list(limits.values()), 0.0)
            for (sequence, limit), draft in zip(limits.items(), drafts, strict=True):
                length = min(_confident(draft, sequence.policy.rules.dspark_confidence), limit, spare)
                proposals[sequence] = Proposal(draft, length)
                spare -= length
        return list(proposals.values())

    def review(self, sequence: Decoding, verdict: Verdict) -> None:
        rules, history = sequence.policy.rules, self._histories[sequence]
        if verdict.proposal.skipped or not rules.pauses:
            return
        window = history.window
        window.add(verdict)
        history.best = max(history.best, verdict.accepted)
        if not verdict.proposal.length:
            history.pause = _no_draft_pause(rules, history.best, verdict.proposal.draft)
        if 0 < rules.break_even_window <= window.cycles and window.unprofitable(rules):
            history.pause, history.window = rules.slow_skip, _Window()
        elif window.cycles >= (rules.review_window or Rules().review_window):
            # A failed review replaces the pause above, even a longer one.
            if 2 * window.no_drafts >= window.cycles or window.slow(rules) or window.unprofitable(rules):
                history.pause = max(rules.review_skip, rules.slow_skip)
            elif 1000 * window.accepted // window.cycles < rules.min_avg_milli:
                history.pause = rules.review_skip
            history.window = _Window()

    def run_deferred(self) -> None:
        """Nothing is put off."""

    def forget(self, sequence: Decoding) -> None:
        self._histories.pop(sequence, None)


def _confident(draft: Draft, threshold: float) -> int:
    """The tokens before the first confidence below the threshold: all, for a draft that has none."""
    return next(
        (k for k, confidence in enumerate(draft.confidences) if confidence < threshold), len(draft.tokens)
    )


def _no_draft_pause(rules: Rules, best: int, draft: Draft) -> int:
    if not rules.no_draft_skip:
        return 0
    if 0 < best <= SHORT_ACCEPT:
        return max(rules.no_draft_skip, rules.short_accept_no_draft_skip)
    cold = 1 / (1 + math.exp(-rules.cold_low_confidence_milli / 1000))  # the setting is a logit
    if not best and draft.confidences and draft.confidences[0] <= cold:
        return max(rules.no_draft_skip, rules.cold_low_confidence_skip)
    return rules.no_draft_skip
