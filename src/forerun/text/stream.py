"""Turns a reply into text as its tokens arrive. Joined, the pieces equal the whole reply's text."""

import codecs
from collections.abc import Callable, Iterable


class Detokenizer:
    """Holds back the bytes of an unfinished character. Bytes that make no character become U+FFFD."""

    def __init__(self, piece: Callable[[int], bytes], strip_space: bool = False) -> None:
        self._piece = piece
        self._strip_space = strip_space
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def push(self, token: int) -> str:
        piece = self._piece(token)
        if piece and self._strip_space:
            piece, self._strip_space = piece.removeprefix(b" "), False
        return self._decoder.decode(piece)

    def flush(self) -> str:
        return self._decoder.decode(b"", final=True)


class StopStrings:
    """Cuts text before the first stop string to be completed, holding back what may become one."""

    def __init__(self, stops: Iterable[str]) -> None:
        self._stops = [stop for stop in stops if stop]
        self._held = ""
        self.met: str | None = None
        """The stop string that ended the text. Nothing is released after it."""

    def push(self, text: str) -> str:
        if self.met is not None:
            return ""
        if not self._stops:
            return text
        text = self._held + text
        # Ranked by where they end, so that the cut does not depend on how the text came in pieces.
        found = [(at + len(stop), at, stop) for stop in self._stops if (at := text.find(stop)) >= 0]
        if found:
            _, start, self.met = min(found)
            self._held = ""
            return text[:start]
        start = min((self._opening(text, stop) for stop in self._stops), default=len(text))
        self._held = text[start:]
        return text[:start]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held

    @staticmethod
    def _opening(text: str, stop: str) -> int:
        """Where the longest end of `text` that begins `stop` starts."""
        starts = range(max(0, len(text) - len(stop) + 1), len(text))
        return next((start for start in starts if stop.startswith(text[start:])), len(text))
