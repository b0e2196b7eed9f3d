"""Chooses what of a long conversation the model still sees."""

import bisect
from collections.abc import Callable, Sequence
from dataclasses import replace

from forerun.text.tools import Turn

DROPPED = "[dropped to make room; call again if it is needed]"


def _cuts(turns: Sequence[Turn]) -> list[tuple[bool, int]]:
    """From the mildest: `(whether it goes altogether, a turn's index)`.

    First old results and thoughts are emptied. Then the oldest turns go, but never the system message, the
    user's latest message, or the latest calls.
    """
    task = max(i for i, turn in enumerate(turns) if turn.role == "user")
    latest = max((i for i, turn in enumerate(turns) if turn.role != "tool"), default=0)
    old = [i for i in range(latest) if turns[i].role != "system" and i != task]
    return [(False, i) for i in old if turns[i].role != "user"] + [(True, i) for i in old]


def _apply(turns: Sequence[Turn], cuts: Sequence[tuple[bool, int]]) -> list[Turn]:
    emptied, gone = ({i for whole, i in cuts if whole is kind} for kind in (False, True))
    kept: list[Turn] = []
    for i, turn in enumerate(turns):
        opening = all(each.role == "system" for each in kept)
        orphan = turn.role == "tool" and i - 1 in gone
        if i in gone or orphan or (opening and turn.role not in ("system", "user")):
            gone.add(i)
        elif i in emptied and turn.role == "tool":
            kept.append(replace(turn, text=min(turn.text, DROPPED, key=len)))
        else:
            kept.append(replace(turn, reasoning="") if i in emptied else turn)
    return kept


def prompt_limit(context: int) -> int:
    """The most tokens that a conversation may take, so that its reply has room."""
    return context - min(context // 4, 8192)


def shrink(turns: Sequence[Turn], count: Callable[[Sequence[Turn]], int], limit: int) -> list[Turn]:
    """The mildest cut to two thirds of `limit` tokens, or else the hardest.

    It cuts deep so as to cut seldom, since each cut costs the cached prefix. If more than `limit` is left,
    the latest results are shortened too. What remains may still be too long.
    """
    cuts, target = _cuts(turns), limit * 2 // 3
    needed = bisect.bisect_left(
        range(len(cuts)), True, key=lambda n: count(_apply(turns, cuts[:n])) <= target
    )
    kept = _apply(turns, cuts[:needed])
    length = max((len(turn.text) for turn in kept if turn.role == "tool"), default=0)
    while length > len(DROPPED) and count(kept) > limit:
        length //= 2
        kept = [
            replace(turn, text=turn.text[:length] + "\n[cut to make room]")
            if turn.role == "tool" and len(turn.text) > length
            else turn
            for turn in kept
        ]
    return kept
