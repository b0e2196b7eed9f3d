"""Moved to `forerun.text.tools`."""

from forerun.text.tools import Delta, Part, ReplyFormat, ReplyReader

__all__ = ["Delta", "Part", "ReplyFormat", "ReplyReader"]
