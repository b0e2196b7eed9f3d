"""Stop strings that spare a reply's thought."""

from collections.abc import Sequence
from dataclasses import replace

from forerun.text import StopStrings
from forerun.text.tools.reader import ReplyReader
from forerun.text.tools.reply_format import ReplyFormat


class AnswerStops:
    """Like `StopStrings`, but it seeks them only past the thought and the markup before the answer."""

    def __init__(self, shape: ReplyFormat, stops: Sequence[str]) -> None:
        self._stops = StopStrings(stops)
        self._reader = ReplyReader(replace(shape, tools=())) if any(stops) else None
        self._held, self._released = "", 0

    @property
    def met(self) -> str | None:
        return self._stops.met

    def push(self, text: str, last: bool = False) -> str:
        if (reader := self._reader) is None:
            return self._stops.push(text)
        reader.push(text, last)
        text, self._held = self._held + text, ""
        count = (reader.settled if reader.answer_at is None else reader.answer_at) - self._released
        self._released += count
        if reader.answer_at is None:
            self._held = text[count:]
            return text[:count]
        self._reader = None
        return text[:count] + self._stops.push(text[count:])

    def flush(self) -> str:
        return self.push("", last=True) + self._stops.flush()
