"""Tool calls, thoughts and structured replies. `constraint` is apart, since its library is slow to import."""

from forerun.text.tools.conversation import Call, Encoded, Turn, encode_turns, is_continued
from forerun.text.tools.dialects import MARKUP, Dialect, detect_dialect
from forerun.text.tools.reader import Delta, Part, ReplyFormat, ReplyReader
from forerun.text.tools.tool import MAX_SCHEMA_DEPTH, Tool, check_depth, parse_json

__all__ = [
    "MARKUP",
    "MAX_SCHEMA_DEPTH",
    "Call",
    "Delta",
    "Dialect",
    "Encoded",
    "Part",
    "ReplyFormat",
    "ReplyReader",
    "Tool",
    "Turn",
    "check_depth",
    "detect_dialect",
    "encode_turns",
    "is_continued",
    "parse_json",
]
