import re
import sys
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from forerun.cli.terminal import ProgressDisplay, neutralise
from tests.support.command import Terminal
from tests.support.tiny import tiny_folder

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")

READING = "\x1b[?2004h"  # prompt_toolkit turns bracketed paste on as it starts to read a line
READ = "\x1b[?2004l"


def say(chat, keys):
    """Type a line, and return all that is shown before the next one is read."""
    chat.type(keys + "\r")
    chat.until(READ)
    return chat.until(READING).replace("\r\n", "\n")


def prompt_tokens(shown):
    return int(re.search(r"prompt (\d+) tokens", shown)[1])


def test_a_chat_keeps_its_turns_until_cleared(model, llm):
    messages = [{"role": "user", "content": "Hello"}]
    first = llm.generate(messages, seed=1, max_tokens=8)
    messages += [{"role": "assistant", "content": first.text}, {"role": "user", "content": "And\nthen?"}]
    second = llm.generate(messages, seed=1, max_tokens=8)

    with Terminal("run", *model, "-n", 8, "--seed", 1, "--stats") as chat:
        chat.until(READING)
        assert neutralise(first.text) in say(chat, "Hello")
        shown = say(chat, "And\x1b\rthen?")
        assert neutralise(second.text) in shown
        assert prompt_tokens(shown) == second.prompt_tokens
        assert "/clear" in say(chat, "/help")
        assert "not a command" in say(chat, "/nope")
        say(chat, "/clear")
        assert prompt_tokens(say(chat, "Hello")) == first.prompt_tokens
        chat.type("/exit\r")
        chat.until(None)
        assert chat.process.wait() == 0


def test_ctrl_c_stops_only_the_reply(model, llm):
    start = neutralise(llm.generate("Hello", seed=1, max_tokens=20, ignore_eos=True).text)[:5]
    with Terminal("run", *model, "--seed", 1, "--ignore-eos") as chat:
        chat.until(READING)
        chat.type("half a line\x03")
        chat.until(READING)
        chat.type("Hello\r")
        chat.until(READ)
        chat.until(start.replace("\n", "\r\n"))
        chat.type("\x03")
        assert "(stopped)" in chat.until(READING)
        chat.type("\x1b[A")  # Up
        chat.until("Hello")
        chat.type("\x03")
        chat.until(READING)
        chat.type("\x04")
        assert "Traceback" not in chat.until(None)
        assert chat.process.wait() == 0


def test_a_full_context_says_what_to_do(model):
    with Terminal("run", *model, "-c", 48, "--ignore-eos", "--stats", "--seed", 1) as chat:
        chat.until(READING)
        assert "send a shorter message" in say(chat, "x" * 60)
        assert "the context is full (48 tokens)" in say(chat, "Hello")
        assert re.search("context is full: this would take .* /clear", say(chat, "More"))
        say(chat, "/clear")
        assert prompt_tokens(say(chat, "Hello")) < 48


@pytest.mark.parametrize("encoding", ["utf-8", "ascii"])
def test_a_models_control_characters_do_not_reach_the_terminal(model, llm, encoding):
    """On a dumb terminal, so that the progress bar writes no escapes of its own."""
    assert "\x1b" in llm.generate("Hi", temperature=100, seed=1, max_tokens=900, ignore_eos=True).text
    flags = ("-p", "Hi", "--temp", 100, "--seed", 1, "-n", 900, "--ignore-eos")
    with Terminal("run", *model, *flags, env={"PYTHONIOENCODING": encoding, "TERM": "dumb"}) as terminal:
        shown = terminal.until(None)
        assert terminal.process.wait() == 0
    assert "\\x1b" in shown
    assert "\x1b" not in shown


def test_a_files_control_characters_do_not_reach_the_terminal(tmp_path):
    folder = tiny_folder("llama", tmp_path / "a\x1b[2Jb")
    (folder / "chat_template.jinja").write_text("{{ raise_exception('\x1b]0;title\x07') }}")
    for arguments in (("inspect",), ("run", "-p", "Hi")):
        with Terminal(*arguments, "-m", folder, "--backend", "reference") as terminal:
            shown = terminal.until(None)
        assert "a\\x1b[2Jb" in shown
        assert "\x1b" not in shown


@given(st.text())
def test_neutralising_leaves_only_tabs_and_newlines(text):
    assert {each for each in neutralise(text) if unicodedata.category(each) == "Cc"} <= {"\t", "\n"}
    assert neutralise(text) == text or not text.isprintable()


def test_progress_without_a_terminal_is_a_line_a_stage(capsys):
    with ProgressDisplay() as progress:
        for stage in (("Compiling", 0, 2), ("Compiling", 1, 2), ("Compiling", 2, 2), ("Repacking", 1, 9)):
            progress(*stage)
    assert capsys.readouterr() == ("", "Compiling...\nRepacking...\n")


def test_progress_on_a_terminal_is_a_bar(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    with ProgressDisplay() as progress:
        progress("[red]Repacking", 1, 4)
    output = capsys.readouterr()
    assert output.out == ""
    assert re.search(r"\[red\]Repacking.*25%", output.err)
