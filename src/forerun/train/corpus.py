"""The conversations that the target wrote, and how they are packed into batches."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from forerun.train.scripts import Turns

LONG_SHARE = 0.5  # of the batches open with one long conversation, made by joining short ones

Openings = Sequence[tuple[int, ...]]
"""Tokens that many conversations start with, such as a system prompt. The teacher reads each only once."""


class Conversation(NamedTuple):
    tokens: NDArray[np.int32]
    replies: NDArray[np.bool_]
    """Whether the target wrote each token as the assistant."""
    greedy: bool


class Batch(NamedTuple):
    """Conversations end to end. Each array has one entry a token."""

    tokens: NDArray[np.int64]
    positions: NDArray[np.int64]
    replies: NDArray[np.bool_]
    openings: NDArray[np.int64] | None = None
    """`[2, tokens]`: where an earlier conversation holds the first tokens of this token's, their first row
    and the one after their last. Otherwise, zeros."""

    def anchors(self) -> NDArray[np.int64]:
        """The rows where a draft can start: a reply's tokens, but for its last."""
        return np.flatnonzero(self.replies[:-1] & self.replies[1:])

    def blocks(self, anchors: NDArray[np.int64], block: int) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
        """Each anchor's row and the `block` after it, and which of the latter are still in its reply."""
        rows = anchors[:, None] + np.arange(block + 1)
        inside = rows[:, 1:] < len(self.tokens)
        rows = np.minimum(rows, len(self.tokens) - 1)
        return rows, np.logical_and.accumulate(inside & self.replies[rows[:, 1:]], axis=1)


def on_device(array: NDArray[np.generic], device: torch.device) -> Tensor:
    """Copy without waiting for the work that a GPU has queued."""
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def distinct(conversations: Sequence[Conversation]) -> list[Conversation]:
    """Without repeats, which could put one conversation on both sides of the split."""
    return list({each.tokens.tobytes(): each for each in conversations}.values())


def split(conversations: Sequence[Conversation], most: int) -> tuple[list[Conversation], list[Conversation]]:
    """Those to train on, and at most `most` greedy ones to hold out, spread evenly over the corpus."""
    conversations = distinct(conversations)
    greedy = [index for index, each in enumerate(conversations) if each.greedy]
    held = set(greedy[:: max(4, -(-len(greedy) // most))])
    return (
        [each for index, each in enumerate(conversations) if index not in held],
        [conversations[index] for index in sorted(held)],
    )


def token_counts(conversations: Sequence[Conversation], vocab_size: int) -> NDArray[np.int64]:
    """In how many conversations' replies each token occurs. A reply that loops so counts only once."""
    counts = np.zeros(vocab_size, np.int64)
    for each in conversations:
        counts[each.tokens[each.replies]] += 1
    return counts


def join(conversations: Sequence[Conversation], turns: Turns) -> Conversation:
    """One conversation that changes its subject. The teacher runs online, so its labels stay exact."""
    tokens, replies = [conversations[0].tokens], [conversations[0].replies]
    for each in conversations[1:]:
        skip = len(turns.opening) if tuple(each.tokens[: len(turns.opening)]) == turns.opening else 0
        seam = np.array(turns.to_user[1:] if skip else (), np.int32)  # a reply brings its own closing token
        tokens += [seam, each.tokens[skip:]]
        replies += [np.zeros(len(seam), np.bool_), each.replies[skip:]]
    return Conversation(np.concatenate(tokens), np.concatenate(replies), greedy=False)


class Packer:
    """Fills one batch. Only the first conversation with each opening brings it."""

    def __init__(self, size: int, openings: Openings = ()) -> None:
        self.room, self._openings = size, openings
        self._groups: dict[tuple[int, ...], list[Conversation]] = {}  # neighbours attend to the same keys

    def add(self, conversation: Conversation) -> None:
        """As much of it as there is room for."""
        tokens, replies, greedy = conversation
        matching = (each for each in self._openings if np.array_equal(tokens[:-1][: len(each)], each))
        group = self._groups.setdefault(opening := next(matching, ()), [])
        first = len(opening) if group else 0
        kept = slice(first, first + self.room)
        group.append(Conversation(tokens[kept], replies[kept], greedy))
        self.room -= len(group[-1].tokens)

    def batch(self) -> Batch:
        """Padded to its size."""
        parts, row = [], 0  # each is [5, tokens]: a line for each of the batch's
        for opening, group in self._groups.items():
            origin = row
            for index, (tokens, replies, _) in enumerate(group):
                shared = len(opening) if index else 0
                span = (origin, origin + shared) if shared else (0, 0)
                positions = shared + np.arange(len(tokens))
                parts.append(np.stack(np.broadcast_arrays(tokens, positions, replies, *span)))
                row += len(tokens)
        lines = np.pad(np.concatenate(parts, 1, dtype=np.int64), ((0, 0), (0, self.room)))
        return Batch(lines[0], lines[1], lines[2] > 0, lines[3:] if self._openings else None)


def pack(conversations: Sequence[Conversation], size: int, openings: Openings = ()) -> Batch:
    """Cut or padded to `size` tokens."""
    packer = Packer(size, openings)
    for each in conversations:
        packer.add(each)
    return packer.batch()


def in_order(conversations: Sequence[Conversation], size: int) -> Iterator[Batch]:
    """Every conversation once, uncut if it fits a batch."""
    group: list[Conversation] = []
    for each in conversations:
        if group and sum(len(member.tokens) for member in group) + len(each.tokens) > size:
            yield pack(group, size)
            group = []
        group.append(each)
    yield pack(group, size)


def shuffled(
    conversations: Sequence[Conversation],
    size: int,
    context: int,
    turns: Turns,
    rng: np.random.Generator,
    openings: Openings = (),
) -> Iterator[Batch]:
    """Full batches without end, each with an anchor. No position reaches `context`."""

    def epochs() -> Iterator[Conversation]:
        while True:
            yield from (conversations[index] for index in rng.permutation(len(conversations)))

    def take(tokens: int) -> list[Conversation]:
        taken = []
        while tokens > 0:
            taken.append(next(stream))
            tokens -= len(taken[-1].tokens)
        return taken

    stream, longest = epochs(), min(size, context)
    while True:
        packer = Packer(size, openings)
        if rng.random() < LONG_SHARE:
            length = int(rng.integers(longest // 8, longest))
            long = join(take(length), turns)
            packer.add(Conversation(long.tokens[:length], long.replies[:length], greedy=False))
        while packer.room:
            packer.add(next(stream))
        batch = packer.batch()
        if len(batch.anchors()):
            yield batch
