"""Tool calls, thoughts and structured replies. `constraint` is apart, as its library is slow to import."""

from forerun.text.tools.conversation import Encoded, encode_turns, thinking_after
from forerun.text.tools.dialect import Dialect
from forerun.text.tools.dialects import detect_dialect
from forerun.text.tools.reader import Delta, Part, ReplyReader
from forerun.text.tools.reply_format import ReplyFormat
from forerun.text.tools.stops import AnswerStops
from forerun.text.tools.tool import MAX_SCHEMA_DEPTH, Tool, check_depth, parse_json
from forerun.text.tools.turns import Call, Turn, is_continued

__all__ = [
    "MAX_SCHEMA_DEPTH",
    "AnswerStops",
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
    "thinking_after",
]
