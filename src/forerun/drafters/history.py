"""The model's earlier replies, in a fixed amount of memory, indexed for prompt lookup."""

from collections.abc import Sequence

import numpy as np

CONTEXT = 3
"""The tokens that must match for a place to be found. Over many replies, pairs match by chance."""

CANDIDATES = 4
"""The most recent places that are looked at for one context."""

END = -1
"""Follows each reply, and equals no token."""


class History:
    """A ring of tokens with hash chains, as in LZ77. New replies overwrite the oldest.

    *Places* are negative indexes into `tokens`, so that they differ from those in a sequence's own text.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self.tokens = np.zeros(size + 1, np.int32).data
        self.tokens[-1] = END  # a match that reaches the ring's seam ends there, and is found anew beyond it
        # Positions count every token ever added, from 1, so that an overwritten one is known by its age.
        self._newest = np.zeros(size, np.int64).data  # by the hash of a context
        self._earlier = np.zeros(size, np.int64).data  # by slot: the position before it with the same hash
        self.added = 0

    def add(self, text: Sequence[int], start: int) -> None:
        """Keep a reply, which is `text` from `start` on. The tokens just before it lead to its beginning."""
        size, first, second, third = self.size, END, END, END
        if size <= CONTEXT:
            return
        for token in (*text[max(0, start - CONTEXT) :][-size:], END):
            self.added += 1
            slot = self.added % size
            self.tokens[slot] = token
            if first != END and token != END:
                bucket = hash((first, second, third)) % size
                self._earlier[slot], self._newest[bucket] = self._newest[bucket], self.added
            first, second, third = second, third, token

    def places(self, context: tuple[int, int, int]) -> list[int]:
        """Of the tokens that have followed `context`, the latest first."""
        size, tokens, found = self.size, self.tokens, []
        position, overwritten = self._newest[hash(context) % size], max(0, self.added - size) + CONTEXT
        for _ in range(CANDIDATES):
            if position <= overwritten:
                break
            slot = position % size
            if (tokens[slot - 3], tokens[slot - 2], tokens[slot - 1]) == context:
                found.append(slot - size - 1)
            position = self._earlier[slot]
        return found
