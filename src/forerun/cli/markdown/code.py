"""Colours a block of code, a line at a time."""

from pygments.lexer import Lexer
from pygments.lexers import get_lexer_by_name
from pygments.token import Comment, Generic, Keyword, Name, Number, Operator, String, is_token_subtype
from pygments.util import ClassNotFound

from forerun.cli.terminal import BLUE, CYAN, FAINT, GREEN, MAGENTA, RED, YELLOW, paint

MAX_OPEN_LINES = 100
"""Of a string or comment. They are lexed again with each new line, to learn where it ends."""

_COLOURS = (
    (Comment, FAINT),
    (String, GREEN),
    (Number, YELLOW),
    (Keyword, MAGENTA),
    (Operator.Word, MAGENTA),
    (Name.Function, BLUE),
    (Name.Class, BLUE),
    (Name.Tag, BLUE),
    (Name.Builtin, CYAN),
    (Generic.Inserted, GREEN),
    (Generic.Deleted, RED),
)


class Highlighter:
    def __init__(self, language: str) -> None:
        self._lexer: Lexer
        try:
            self._lexer = get_lexer_by_name(language)
        except ClassNotFound:
            self._lexer = get_lexer_by_name("text")
        self._open = ""

    def painted(self, line: str) -> str:
        """The same characters, in colour."""
        source, start = f"{self._open}{line}\n", len(self._open)
        pieces, unfinished = [], False
        for at, kind, text in self._lexer.get_tokens_unprocessed(source):
            if own := text[max(0, start - at) :].removesuffix("\n"):
                pieces.append(
                    (own, next((colour for group, colour in _COLOURS if is_token_subtype(kind, group)), ""))
                )
            unfinished = is_token_subtype(kind, String) or is_token_subtype(kind, Comment.Multiline)
        self._open = source if unfinished and source.count("\n") < MAX_OPEN_LINES else ""
        if "".join(text for text, _ in pieces) != line:  # some lexers report no usable positions
            return line
        return "".join(paint(text, colour) for text, colour in pieces)
