import re
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.cells import cell_len

from forerun.cli.display import ReplyDisplay
from forerun.cli.markdown.renderer import MarkdownRenderer
from forerun.config.settings import Settings

STYLE = re.compile(r"\x1b\[[\d;]*m")
WIDTH = 30


@pytest.fixture(autouse=True, scope="module")
def a_narrow_colour_terminal():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("COLUMNS", str(WIDTH + 1))
        patch.setenv("LINES", "24")
        patch.setenv("TERM", "xterm")
        patch.delenv("NO_COLOR", raising=False)
        yield


def written(*pieces, ended=True):
    output = []
    renderer = MarkdownRenderer(output.append)
    for piece in pieces:
        renderer.push(piece)
    if ended:
        renderer.close()
    return "".join(output)


def seen(output):
    """What is left on the screen, without its colours."""
    return STYLE.sub("", re.sub(r"[^\n]*\r\x1b\[K", "", output))


@pytest.mark.parametrize(
    ("source", "screen"),
    [
        ("The quick brown fox jumps over the lazy dog.", "The quick brown fox jumps over\nthe lazy dog."),
        ("## A **bold** `x  y` ~~no~~", "A bold x  y no"),
        ("* one two three four five six seven\n  - in", "• one two three four five six\n  seven\n  • in"),
        ("10. one two three four five six", "10. one two three four five\n    six"),
        ("> one two three four five six seven", "│ one two three four five six\n│ seven"),
        ("[the site](http://a.b/c)", "the site (http://a.b/c)"),
        ("a\n\n---\n42", "a\n\n" + "─" * WIDTH + "\n42"),
        ("see http://" + "x" * 40 + " now", "see\nhttp://" + "x" * 40 + "\nnow"),
        ("漢" * 20, "漢" * 15 + "\n" + "漢" * 5),
        ("| a | b |\n|---|--:|\n| **x** | 10 |\nend", "a    b\n──────\nx   10\nend"),
    ],
)
def test_what_is_shown(source, screen):
    assert seen(written(source)) == seen(written(*source)) == screen + "\n"


@pytest.mark.parametrize(
    "source",
    [
        "2*3*4 and x**2 + y**2",
        "__init__ and a_b_c",
        r"\(a\) \* <b>x</b> &amp;",
        "an *open `one [here",
        "| not a table",
        "| a |\n|---|\n| 1 | 2 |",
        "```python\n# **not** bold, and far longer than any line\n\tx = '''a\n\n- b'''\n```",
        "````\n```\n# inner\n````",
    ],
)
def test_what_is_not_markup_keeps_every_character(source):
    assert seen(written(source)) == seen(written(*source)) == source + "\n"


def test_styles():
    assert "\x1b[1mvery\x1b[0m \x1b[1;3mbold\x1b[0m," in written(*"**very *bold***, yes")
    code = written(*'```py\ndef f():\n    """a\n    def\n    """\n```')
    assert ("\x1b[35mdef\x1b[0m" in code, "\x1b[32m    def\x1b[0m" in code) == (True, True)


def test_text_is_shown_before_its_line_ends():
    assert seen(written(*"One **two** three fo", ended=False)) == "One two three"
    assert seen(written(*"```\nprint(", ended=False)) == "```\nprint("
    assert seen(written(*"an *open star " + "word " * 100, ended=False)).count("word") == 100


def test_without_colours_the_marks_stay(monkeypatch):
    monkeypatch.setenv("NO_COLOR", "1")
    source = "# A **b** `c`\n```py\ndef f(): pass\n```\n| a |\n|---|\n"
    assert written(*source) == source


MARKDOWN = st.lists(
    st.sampled_from(
        [
            *"\n\n   *`#>-|[]()_\t漢",
            "**",
            "```",
            "1. ",
            "|---|",
            "word",
            "é",
            "\r",
            "\x1b[2J",
            "\x9b",
            "&#27;",
        ]
    ),
    max_size=40,
)


@given(MARKDOWN)
def test_any_reply_looks_the_same_however_it_is_cut_and_controls_nothing(pieces):
    source = "".join(pieces)
    screen = seen(written(source))
    assert seen(written(*source)) == seen(written(*pieces)) == screen
    assert not re.search("[\x00-\x08\x0b-\x1f\x7f-\x9f]", screen)
    assert screen.count("word") == source.count("word") or "|---|" in source


@given(st.lists(st.text("ab漢é", min_size=1, max_size=12), min_size=1))
def test_prose_fits_the_width_and_loses_nothing(words):
    screen = seen(written(" ".join(words)))
    assert max(map(cell_len, screen.split("\n"))) <= WIDTH
    assert "".join(screen.split()) == "".join(words)


@pytest.mark.parametrize(
    ("terminal", "changes", "screen"),
    [
        (True, {}, "Thinking...\n│ Let me see, one two three\n│ four.\n\nYes\\x07\n"),
        (True, {"hide_thinking": True}, "Thinking...\n\nYes\\x07\n"),
        (False, {"hide_thinking": True}, "**Yes**\x07\n"),
    ],
)
def test_a_thought_is_shown_apart(capsys, monkeypatch, terminal, changes, screen):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: terminal)
    with ReplyDisplay(Settings(**changes)) as display:
        display.show("reasoning", "Let me see, one two three four.")
        display.show("text", "**Yes**\x07")
    assert seen(capsys.readouterr().out) == screen
