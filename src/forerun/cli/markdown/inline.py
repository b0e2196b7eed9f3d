"""Emphasis, code spans and links.

Underscores, backslashes, HTML and a star within a word are left as they are. In a model's replies they are
far more often code or mathematics (`__init__`, `\\(x\\)`, `2*3*4`) than markup.
"""

import re
from collections.abc import Iterator

from markdown_it import MarkdownIt
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token

from forerun.cli.terminal import BOLD, CYAN, FAINT, ITALIC, STRUCK, UNDERLINED

_STYLES = {"strong": BOLD, "em": ITALIC, "s": STRUCK, "a": UNDERLINED}
_MARKUP = re.compile(r"[*`\[~]")
_LITERAL = re.compile(r"_+|(?<=[\w)])\*+(?=[\w(])", re.ASCII)
_OPENER = re.compile(r"`|(?<![A-Za-z0-9)*])\*+[^\s*]|~~\S|\[[^\]]*$|\]\([^)]*$")


def _literal(state: StateInline, silent: bool) -> bool:
    if found := _LITERAL.match(state.src, state.pos, state.posMax):
        if not silent:
            state.pending += found[0]
        state.pos = found.end()
    return bool(found)


_PARSER = MarkdownIt("zero").enable(["backticks", "emphasis", "strikethrough", "link"])
_PARSER.inline.ruler.before("emphasis", "literal", _literal)


def _tokens(text: str) -> list[Token]:
    if not _MARKUP.search(text):
        return [Token("text", "", 0, content=text)]
    return _PARSER.parseInline(text)[0].children or []


def is_unfinished(text: str) -> bool:
    """Whether something has been opened that later text may close."""
    return any(token.type == "text" and _OPENER.search(token.content) for token in _tokens(text))


def spans(text: str, style: str = "") -> Iterator[tuple[str, str]]:
    """Each piece of text with its style. A link's target is spelled out, and never becomes a hyperlink."""
    styles, target = [style], ""
    for token in _tokens(text):
        if token.nesting > 0:
            styles.append(_STYLES[token.tag])
            target = str(token.attrGet("href") or target)
        elif token.nesting < 0:
            styles.pop()
            if token.tag == "a":
                yield f" ({target})", FAINT
        else:
            own = CYAN if token.type == "code_inline" else ""
            yield token.content, ";".join(filter(None, [*styles, own]))
