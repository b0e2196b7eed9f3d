"""Moved to `forerun.text.tools`."""

from forerun.text.tools.reader import Delta, Part, ReplyFormat, ReplyReader

__all__ = ["Delta", "Part", "ReplyFormat", "ReplyReader"]
