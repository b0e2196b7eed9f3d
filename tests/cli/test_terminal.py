import json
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


def test_a_chat_runs_to_three_times_its_context_and_is_resumed_in_a_new_process(model, llm, tmp_path):
    context, env = 160, {"XDG_DATA_HOME": str(tmp_path)}
    flags = ("--backend", "reference", "-c", context, "-n", 8, "--ignore-eos", "--seed", 1, "--stats")
    questions = [f"Question {number}, which is long enough." for number in range(8)]
    with Terminal("run", model[1], *flags, env=env) as chat:
        chat.until(READING)
        say(chat, "/sys\t" + '"""Be\rbrief."""')
        shown = [say(chat, question) for question in questions]
        assert "no longer sees the first" in "".join(shown)
        assert max(map(prompt_tokens, shown)) + 8 <= context
        assert re.search(r"context [1-9]\d", chat.until("%"))
        assert not any(tmp_path.rglob("*.json"))
        assert "forerun run --resume trip" in say(chat, "/save trip")
        chat.type("/bye\r")
        assert "Traceback" not in chat.until(None)

    saved = json.loads((tmp_path / "forerun/chats/trip.json").read_text())
    messages = [{"role": turn["role"], "content": turn.get("text", "")} for turn in saved["turns"]]
    assert (saved["version"], saved["system"]) == (1, "Be\nbrief.")
    assert [message["content"] for message in messages[::2]] == questions
    assert llm.count_tokens(messages) >= 3 * context

    with Terminal("run", "--resume", "trip", *flags, "-c", 2000, "--plain", env=env) as chat:
        assert questions[-1] in chat.until(READING)
        shown = say(chat, "And now?")
    whole = [*messages, {"role": "user", "content": "And now?"}]
    expected = llm.generate(whole, system="Be\nbrief.", max_tokens=8, ignore_eos=True, seed=1)
    assert (prompt_tokens(shown), neutralise(expected.text) in shown) == (expected.prompt_tokens, True)


def test_a_chat_keeps_its_turns_until_cleared(model, llm):
    messages = [{"role": "user", "content": "Hello"}]
    first = llm.generate(messages, seed=1, max_tokens=8)
    messages += [{"role": "assistant", "content": first.text}, {"role": "user", "content": "And\nthen?"}]
    second = llm.generate(messages, seed=1, max_tokens=8)

    with Terminal("run", *model, "-n", 8, "--seed", 1, "--stats", "--plain") as chat:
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
    with Terminal("run", *model, "--seed", 1, "--ignore-eos", "--plain") as chat:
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


def test_a_download_shows_its_size(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    with ProgressDisplay() as progress:
        progress("Downloading a/b", 10**9, 4 * 10**9)
    assert "1.0/4.0 GB" in capsys.readouterr().err


def test_progress_on_a_terminal_is_a_bar(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    with ProgressDisplay() as progress:
        progress("[red]Repacking", 1, 4)
    output = capsys.readouterr()
    assert output.out == ""
    assert re.search(r"\[red\]Repacking.*25%", output.err)
