"""What drafters have cost, and the credit that they have earned. Times are in one-row steps."""

from bisect import bisect
from collections import defaultdict
from dataclasses import dataclass, field

ALLOWANCE = (1.0, 4.0)
"""The cycles' worth of time that a drafter may lose before it is paused: when new, and once it is proven."""

PROVEN = 100
"""The uses after which a drafter has the larger allowance."""

CATCH_UP_SHARE = 0.1
MAX_CATCH_UP = 25.6
"""A drafter in good standing may read text that it missed for a tenth of the coming tokens' time. That is at
most so many cycles, a tenth of a usual reply's, since most replies end long before their limit."""

STRENGTHS = (3, 6, 10)
"""A drafter has an account for each range of the tokens that a sequence could expect without it. One that
does not pay while lookup copies a passage is thus not paused for the prose that follows."""

WARM_UP = 4
"""A drafter's first calls touch new memory, so its cost is the least of this many."""

MEMORY = 0.95
"""A mean is over about the last twenty samples, which is a few sentences of a reply."""


@dataclass
class Mean:
    """A mean that forgets."""

    value: float = 0.0
    weight: float = 0.0

    def add(self, sample: float) -> None:
        self.weight = self.weight * MEMORY + 1
        self.value += (sample - self.value) / self.weight


class Cost(Mean):
    @property
    def usual(self) -> float:
        return self.value if self.weight > 1 else 0.0  # one sample is no measure

    def note(self, steps: float) -> None:
        if 0 < self.weight < WARM_UP:
            self.value = steps = min(steps, self.value)
        self.add(min(steps, 2 * self.value or steps))  # it may have been descheduled


@dataclass
class Account:
    """The time, in cycles, that asking a drafter has saved. It is asked while the balance is positive.

    Savings are capped, so a drafter that stops paying is soon paused, but not by a few unlucky cycles.
    """

    balance: float = ALLOWANCE[0]
    uses: int = 0
    overdrawn: bool = False
    """Since it was last at its cap."""

    def enter(self, saved: float, cycles: int = 1) -> None:
        self.uses += cycles
        cap = ALLOWANCE[0] + (ALLOWANCE[1] - ALLOWANCE[0]) * min(1, self.uses / PROVEN)
        self.balance = min(self.balance + saved * cycles, max(cap, self.balance))
        self.overdrawn = self.balance <= 0 or (self.overdrawn and self.balance < cap)

    def pay_to_catch_up(self, cycles: float, coming_tokens: int) -> bool:
        """Whether the drafter may take so long over text that it missed. If so, that is booked."""
        if not self.overdrawn and cycles <= min(MAX_CATCH_UP, CATCH_UP_SHARE * coming_tokens):
            cycles = 0
        if self.balance <= cycles:
            return False
        self.balance -= cycles
        return True


@dataclass
class DrafterCosts:
    steps: Cost = field(default_factory=Cost)
    """Its own work, calibrating its drafts, and sharing out the rows."""
    blending: Cost = field(default_factory=Cost)
    """Its hints into others' drafts."""
    steps_a_token: Mean = field(default_factory=Mean)
    accounts: dict[int, Account] = field(default_factory=lambda: defaultdict(Account))

    def account(self, expected_without: float) -> Account:
        return self.accounts[bisect(STRENGTHS, expected_without)]


@dataclass
class BatchCosts:
    """For batches of about one size."""

    tokens: Mean = field(default_factory=lambda: Mean(1, 1))
    """Of a cycle, relative to a plain one, as are the steps."""
    steps: Mean = field(default_factory=lambda: Mean(1, 1))
    planning: Cost = field(default_factory=Cost)
    """What a cycle with drafts takes in the scheduler, beside the asking."""
    plain_cycles: int = 0
    drafters: dict[str, DrafterCosts] = field(default_factory=lambda: defaultdict(DrafterCosts))
    on_track: dict[str, DrafterCosts] = field(default_factory=lambda: defaultdict(DrafterCosts))
    """For the cycles that ask a drafter only about the sequences on whose track it is."""
