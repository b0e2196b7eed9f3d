"""The user's recorded conversations, and new prompts of their kind.

A drafter would learn a few hundred conversations by heart. So the target also answers many variants of
their prompts, and that is most of what the drafter sees.
"""

import random
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import xxhash

from forerun.contracts.errors import PromptError
from forerun.generation.recording import PATTERN, read_recorded
from forerun.text import Tokenizer
from forerun.train.corpus import Conversation
from forerun.train.scripts import ORDERS, SPANS, Turns

MOST_TOKENS = 1 << 28
HELD_OUT_SHARE, MOST_HELD_OUT = 0.1, 100
KEPT_START = 0.125  # of a conversation that is cut to fit: its system prompt sets the rest's manner
SPLICES = (0, 1, 1, 2, 3)  # one of these counts is drawn for each variant
REWRITTEN_SHARE = 0.5


def read_conversations(
    folders: Sequence[Path], tokenizer: Tokenizer, vocab_size: int, report: Callable[[str], None]
) -> list[Conversation]:
    """Those that cannot be used are counted in a notice, which names the first."""
    conversations, tokens = [], 0
    skipped: Counter[str] = Counter()
    firsts: dict[str, object] = {}

    def skip(reason: str, example: object) -> None:
        skipped[reason] += 1
        firsts.setdefault(reason, example)

    for folder in folders:
        if not (paths := sorted(folder.glob(PATTERN), reverse=True)):
            raise PromptError(f"{folder} holds no recorded conversations; make some with --record {folder}")
        for path in paths:
            if tokens > MOST_TOKENS:
                skip(f"are older than the latest {MOST_TOKENS:,} tokens", path)
                continue
            try:
                ids, spans, text = read_recorded(path)
            except PromptError as error:
                skip("cannot be read", error)
                continue
            replies = np.zeros(len(ids), np.bool_)
            for start, stop in spans:
                replies[max(start, 1) : stop] = True
            if max(ids, default=0) >= vocab_size or tokenizer.decode(ids, controls=True) != text:
                skip("have another model's tokens, or an edited text", path)
            elif not (replies[:-1] & replies[1:]).any():
                skip("have no reply of two tokens or more", path)
            else:
                conversations.append(Conversation(np.array(ids, np.int32), replies, greedy=False))
                tokens += len(ids)
    notices = [
        f"{count:,} recorded conversations that {reason} ({firsts[reason]})"
        for reason, count in skipped.items()
    ]
    if not conversations:
        raise PromptError(f"nothing is left to train on without {', and '.join(notices)}")
    for notice in notices:
        report(f"Leaving out {notice}.")
    return conversations


def split(conversations: Sequence[Conversation]) -> tuple[list[Conversation], list[Conversation]]:
    """Those to train on, and those to hold out. Conversations that start with one prompt stay together."""
    keys = [xxhash.xxh3_64_intdigest(each.tokens[: each.replies.argmax()].data) for each in conversations]
    ranked = sorted(set(keys))
    held = set(ranked[: min(MOST_HELD_OUT, int(HELD_OUT_SHARE * len(ranked)))])
    pairs = [*zip(keys, conversations, strict=True)]
    return [each for key, each in pairs if key not in held], [each for key, each in pairs if key in held]


def cut_to(conversation: Conversation, length: int) -> list[Conversation]:
    """Its parts that have a reply. All begin as it does, and go on with a stretch of the rest."""
    tokens, replies, _ = conversation
    if len(tokens) <= length:
        return [conversation]
    start = max(1, int(KEPT_START * length))
    stretch, parts = length - start, []
    for stop in range(len(tokens), start, -(stretch // 2)):  # each reply has half a stretch or more behind it
        first = max(start, stop - stretch)
        rows = np.r_[:start, first:stop]
        taught = replies[rows] & ((rows >= stop - stretch // 2) | (stop - stretch // 2 <= start))
        taught[start] &= first == start
        if (taught[:-1] & taught[1:]).any():
            parts.append(Conversation(tokens[rows], taught, greedy=False))
    return parts


def variants(
    conversations: Sequence[Conversation],
    tokenizer: Tokenizer,
    modes: Sequence[Turns],
    room: int,
    count: int,
    seed: int,
) -> list[list[int]]:
    """`count` prompts of up to `room` tokens, as scripts have them; or none, if all are longer.

    A variant changes only its last message. It may cross over to another prompt where the two have a pair of
    tokens in common, and may leave the rest of one sentence for the target to write.
    """
    prompts = {
        tuple(each.tokens[:stop].tolist())
        for each in conversations
        for stop in np.flatnonzero(~each.replies[:-1] & each.replies[1:]) + 1
        if stop <= room
    }
    parts = [_last_message(prompt, tokenizer, modes) for prompt in sorted(prompts)]
    endings = defaultdict(list)
    for _, message, _ in parts:
        for index in range(len(message) - 1):
            endings[message[index : index + 2]].append((message, index))
    rng, sentence_end = random.Random(seed), re.compile(SPANS["sentence"].until)

    def variant(before: tuple[int, ...], message: tuple[int, ...], after: tuple[int, ...]) -> list[int]:
        for _ in range(rng.choice(SPLICES) if len(message) > 2 else 0):
            index = rng.randrange(len(message) - 1)
            other, start = rng.choice(endings[message[index : index + 2]])
            spliced = message[:index] + other[start:]
            message = spliced if len(before) + len(spliced) + len(after) <= room else message
        if len(message) > 2 and rng.random() < REWRITTEN_SHARE:
            stop = start = rng.randrange(1, len(message))
            while stop < len(message) and not sentence_end.search(tokenizer.piece(message[stop])):
                stop += 1
            stop += stop < len(message) and not tokenizer.piece(message[stop]).startswith(b"\n")
            message = (*message[:start], ORDERS["sentence"], *message[stop:])
        return [*before, *message, *after]

    return [variant(*rng.choice(parts)) for _ in range(count if parts else 0)]


def _last_message(
    prompt: tuple[int, ...], tokenizer: Tokenizer, modes: Sequence[Turns]
) -> tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...]]:
    """What precedes it, itself, and what follows. It is empty in a prompt that the template did not end."""
    after = max(
        (each.to_reply for each in modes if prompt[-len(each.to_reply) :] == each.to_reply),
        key=len,
        default=(),
    )
    stop = len(prompt) - len(after)
    markers = [index for index in range(stop) if prompt[index] in tokenizer.control_ids]
    # A role's name may follow the last marker.
    lead = next(
        (count for count, token in enumerate(reversed(modes[0].to_user)) if token in tokenizer.control_ids), 0
    )
    start = min(stop, markers[-1] + 1 + lead) if after and markers else stop
    return prompt[:start], prompt[start:stop], after
