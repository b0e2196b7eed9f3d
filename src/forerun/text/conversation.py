"""Moved to `forerun.text.tools`."""

from forerun.text.tools import Call, Encoded, Turn, encode_turns, is_continued

__all__ = ["Call", "Encoded", "Turn", "encode_turns", "is_continued"]
