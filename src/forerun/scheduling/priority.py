"""What a token is worth to each sequence of a batch.

Most of a step's cost is shared, and is paid for as long as the slowest reply lasts. Drafts that only hurry
the quick replies save little of it, and their cost holds up the slow ones.
"""

from collections.abc import Mapping, Sequence

from forerun.contracts.drafter import Decoding

FEW = 4
"""A batch of up to this many is small: its sequences are all worth the same."""

POWER = 6
"""Priority grows as this power of slowness, which makes it a soft choice of the slowest reply."""

EVEN = 0.1
"""The part of the shared cost that counts for all alike: nobody knows which reply will end last."""

MEMORY = 0.98


class Priorities:
    def __init__(self) -> None:
        self._offered: dict[Decoding, tuple[float, float]] = {}  # tokens and cycles, both fading

    def note(self, expected: Mapping[Decoding, float]) -> None:
        """The drafts that each would be expected to accept, if all got rows."""
        for sequence, drafts in expected.items():
            tokens, cycles = self._offered.get(sequence, (6.0, 3.0))
            self._offered[sequence] = tokens * MEMORY + 1 + drafts, cycles * MEMORY + 1

    def of(self, sequences: Sequence[Decoding], shared: float) -> dict[Decoding, float]:
        """1 on average. `shared` is the part of a cycle's cost that a single sequence would have too."""
        if len(sequences) <= FEW:
            return dict.fromkeys(sequences, 1.0)
        offered = [self._offered.get(sequence, (2.0, 1.0)) for sequence in sequences]
        slowness = [(cycles / tokens) ** POWER for tokens, cycles in offered]
        uneven = shared * (1 - EVEN)
        scale = uneven * len(sequences) / sum(slowness)
        return {s: 1 - uneven + scale * slow for s, slow in zip(sequences, slowness, strict=True)}

    def forget(self, sequence: Decoding) -> None:
        self._offered.pop(sequence, None)
