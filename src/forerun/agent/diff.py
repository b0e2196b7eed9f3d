"""The diff that the user sees before a write."""

import difflib
from collections.abc import Iterator, Sequence

MAX_COMPARISONS = 1_000_000
"""Matching takes quadratic time, so a change with more pairs of lines is shown as one replacement."""


def _shared_start(old: Sequence[str], new: Sequence[str]) -> int:
    shorter = min(len(old), len(new))
    return next((at for at in range(shorter) if old[at] != new[at]), shorter)


class _Matcher(difflib.SequenceMatcher[str]):
    """Searches only between the first and the last line that differ."""

    def __init__(self, old: Sequence[str], new: Sequence[str]) -> None:
        super().__init__(None, old, new)
        self._old, self._new = old, new

    def get_matching_blocks(self) -> list[difflib.Match]:
        head = _shared_start(self._old, self._new)
        tail = _shared_start(self._old[head:][::-1], self._new[head:][::-1])
        old, new = (lines[head : len(lines) - tail] for lines in (self._old, self._new))
        blocks = [difflib.Match(0, 0, head)]
        if len(old) * len(new) <= MAX_COMPARISONS:
            between = difflib.SequenceMatcher(None, old, new).get_matching_blocks()[:-1]
            blocks += [difflib.Match(head + a, head + b, size) for a, b, size in between]
        return [*blocks, difflib.Match(head + len(old), head + len(new), tail)]


def _range(start: int, stop: int) -> str:
    """An empty range is named by the line before it."""
    return f"{start + 1 if stop > start else start},{stop - start}"


def _hunks(old: Sequence[str], new: Sequence[str]) -> Iterator[str]:
    for hunk in _Matcher(old, new).get_grouped_opcodes():
        first, last = hunk[0], hunk[-1]
        yield f"@@ -{_range(first[1], last[2])} +{_range(first[3], last[4])} @@\n"
        for tag, old_start, old_stop, new_start, new_stop in hunk:
            yield from ((" " if tag == "equal" else "-") + line for line in old[old_start:old_stop])
            if tag != "equal":
                yield from ("+" + line for line in new[new_start:new_stop])


def unified_diff(old_name: str, new_name: str, old: Sequence[str], new: Sequence[str]) -> str:
    """The lines keep their newlines."""
    lines = (f"--- {old_name}\n", f"+++ {new_name}\n", *_hunks(old, new))
    return "".join(
        line if line.endswith("\n") else line + "\n\\ No newline at end of file\n" for line in lines
    )
