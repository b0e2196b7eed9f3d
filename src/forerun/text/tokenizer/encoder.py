"""From text to ids, with a say in which control tokens count and in how much text is worth encoding."""

import secrets
import threading
from collections.abc import Mapping, Sequence

import tokenizers

from forerun.contracts.errors import ContextError, ModelError, PromptError
from forerun.text.tokenizer.escaping import Escaper

SLICE = 1 << 15
"""Characters of a very long text that are counted at a time."""

LONG_TEXT = 4096
"""Characters that take a few milliseconds to encode."""

MARGIN = 64
"""More tokens than a cut through a text can add or change."""


def may_overflow(characters: int, context: int) -> bool:
    """Shorter text is cheap enough to encode whole, whether or not it fits."""
    return characters >= 8 * context + SLICE


class Encoder:
    """Safe to use from several threads."""

    def __init__(self, codec: tokenizers.Tokenizer, controls: Mapping[int, str], name: str) -> None:
        self._codec = codec
        self._controls = controls
        self._name = name
        self._lock = threading.Lock()
        # Stands in for control tokens while the text between them is encoded as plain text.
        self._placeholder = f"<{secrets.token_hex(16)}>"
        codec.add_tokens([tokenizers.AddedToken(self._placeholder, normalized=False)])

    def encode(self, text: str) -> list[int]:
        """Control tokens in the text count."""
        ids: list[int] = self._run(text, controls=True, offsets=False).ids
        return ids

    def encode_start(self, text: str, count: int) -> list[int]:
        """The first `count` ids, without encoding much more of the text than they cover."""
        end = SLICE
        while len(ids := self.encode(text[:end])) < count + MARGIN and end < len(text):
            end *= 2
        return ids[:count]

    def encode_escaped(self, text: str, escaper: Escaper) -> list[int]:
        """Keep the control tokens of `text`, and encode the unescaped text between them as plain text."""
        if not escaper.has_escaped:
            return self.encode(text)
        encoding = self._run(text, controls=True)
        controls, between, position = [], [], 0
        for token, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            if self._is_control(token, text[start:end]):
                controls.append(token)
                between.append(escaper.unescape(text[position:start]))
                position = end
        return self.interleave([*between, escaper.unescape(text[position:])], controls)

    def interleave(self, texts: Sequence[str], controls: Sequence[int]) -> list[int]:
        """Plain texts, with a control token between each two.

        They are encoded in one piece, since a tokenizer may treat the very start of a text differently.
        """
        text = self._placeholder.join(texts)
        encoding = self._run(text, controls=False)
        placeholder, pending = self._codec.token_to_id(self._placeholder), iter(controls)
        ids = []
        for token, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            if token == placeholder:
                ids.append(next(pending))
            elif self._is_control(token, text[start:end]):
                # The merges themselves can arrive at a control token. Spell it out instead.
                ids += [
                    part.id for each in self._controls[token] for part in self._codec.model.tokenize(each)
                ]
            else:
                ids.append(token)
        return ids

    def refuse_overlong(self, text: str, context: int) -> None:
        """Raise ContextError, with an estimated count, for text far beyond the context. Encoding all of it
        could take seconds and gigabytes."""
        if not may_overflow(len(text), context):
            return
        count = 0
        for start in range(0, len(text), SLICE):
            count += len(self.encode(text[start : start + SLICE]))
            if count > context * 1.05 + MARGIN:
                raise ContextError(max(count, count * len(text) // (start + SLICE)), context)

    def _is_control(self, token: int, covered: str) -> bool:
        """The unknown token is a control token too, but may stand for other text than its name."""
        return token in self._controls and self._controls[token] in covered

    def _run(self, text: str, *, controls: bool, offsets: bool = True) -> tokenizers.Encoding:
        try:
            text.encode()
        except UnicodeEncodeError as problem:
            raise PromptError(
                f"the prompt is not valid Unicode: it holds the lone surrogate {text[problem.start]!a}"
            ) from None
        with self._lock:
            self._codec.encode_special_tokens = not controls
            try:
                if len(text) <= LONG_TEXT:
                    return self._codec.encode(text, add_special_tokens=False)
                # Unlike `encode`, these let other threads run meanwhile.
                encode = self._codec.encode_batch if offsets else self._codec.encode_batch_fast
                return encode([text], add_special_tokens=False)[0]
            except Exception as problem:  # the library raises nothing more specific
                raise ModelError(f"{self._name}: the tokenizer fails on this text: {problem}") from None
