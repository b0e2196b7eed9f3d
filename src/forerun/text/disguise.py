"""Hides control-token text in messages while a template renders them.

The first character of each occurrence is swapped for a private-use character. Every control token left in
the rendered prompt is then the template's own, and the swap is undone in the text between them.
"""

import json
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from forerun.contracts.errors import PromptError

MAX_DEPTH = 64
"""Levels of lists and objects in messages and tools."""

_PRIVATE = range(0xF0000, 0xFFFFE)
_PRIVATE_CHARACTER = re.compile("[\U000f0000-\U000ffffd]")


class ControlText:
    """Finds where text spells a control token."""

    def __init__(self, tokens: Collection[str]) -> None:
        self._pattern = re.compile("|".join(map(re.escape, sorted(tokens))) or "(?!)")
        self._openings = {token[:cut] for token in tokens for cut in range(1, len(token))}
        self._longest = max(map(len, tokens), default=0)

    def starts(self, text: str) -> Iterator[int]:
        """Also where the text ends in the middle of one, which whatever comes next could complete."""
        match = self._pattern.search(text)
        while match:
            yield match.start()
            match = self._pattern.search(text, match.start() + 1)
        for end in {len(text), len(text.rstrip())}:
            yield from (i for i in range(max(0, end - self._longest), end) if text[i:end] in self._openings)


def _strings(value: Any, depth: int = 0) -> Iterator[str]:
    if depth > MAX_DEPTH:
        raise PromptError(f"the messages are nested more than {MAX_DEPTH} levels deep")
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from _strings(key, depth + 1)
            yield from _strings(item, depth + 1)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _strings(item, depth + 1)


class Disguise:
    """`hidden` is a copy of `value`, with control-token text hidden in every string at any depth."""

    def __init__(self, controls: ControlText, value: Any, template: str) -> None:
        taken = {found for text in (template, *_strings(value)) for found in _PRIVATE_CHARACTER.findall(text)}
        self._spare = (chr(code) for code in _PRIVATE if chr(code) not in taken)
        self._controls = controls
        self._masks: dict[str, str] = {}
        self.hidden = self._hide(value)

    def __bool__(self) -> bool:
        """Whether there was anything to hide."""
        return bool(self._masks)

    def reveal(self, text: str) -> str:
        for character, mask in self._masks.items():
            text = text.replace(mask, character)
            for spell in (json.dumps, repr):  # templates that print an object may escape the mask
                text = text.replace(spell(mask)[1:-1], spell(character)[1:-1])
        return text

    def _mask(self, character: str) -> str:
        if character not in self._masks:
            mask = next(self._spare, None)
            if mask is None:
                raise PromptError("the messages use every private-use character of Unicode's plane 15")
            self._masks[character] = mask
        return self._masks[character]

    def _hide(self, value: Any) -> Any:
        if isinstance(value, str):
            starts = set(self._controls.starts(value))
            if not starts:
                return value
            return "".join(self._mask(each) if i in starts else each for i, each in enumerate(value))
        if isinstance(value, Mapping):
            return {self._hide(key): self._hide(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._hide(item) for item in value]
        return value
