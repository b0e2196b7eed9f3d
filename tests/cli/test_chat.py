"""The chat's commands, with keys that are typed in this process. test_terminal.py has a real terminal."""

import json
import os
import sys

import pytest
from prompt_toolkit.application import create_app_session
from prompt_toolkit.input import create_pipe_input
from prompt_toolkit.output import DummyOutput

import forerun
from forerun.cli.chat import editor, saved
from forerun.cli.chat.commands import ChatCommands
from forerun.cli.chat.state import Chat
from tests.support.system import is_private, user_folders_at


@pytest.fixture(scope="module")
def small(folder):
    with forerun.load(folder, backend="reference", context=200, max_tokens=4, ignore_eos=True, seed=1) as llm:
        yield llm


@pytest.fixture
def talk(small, tmp_path, monkeypatch, capsys):
    """Types the lines into a new chat, which then also has `notes` and the `prompts` that the model got."""
    for variable in user_folders_at(tmp_path).items():
        monkeypatch.setenv(*variable)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(editor, "create_output", lambda **_: DummyOutput())
    stream = small.stream

    def run(*lines):
        chat = Chat(small)
        chat.prompts = []

        def recorded(messages, **options):
            chat.prompts.append([message["content"] for message in messages])
            return stream(messages, **options)

        monkeypatch.setattr(small, "stream", recorded)
        with create_pipe_input() as keys, create_app_session(input=keys, output=DummyOutput()):
            keys.send_text("".join(f"{line}\r" for line in (*lines, "/exit")))
            ChatCommands(chat).run()
        chat.notes = capsys.readouterr().err
        return chat

    return run


def test_a_command_never_reaches_the_model(talk):
    chat = talk("/sav a", "/Nope at all", "/clear it", "/usr/bin/env is what?", '"""/tmp is what?"""', "  ")
    assert [prompt[-1] for prompt in chat.prompts] == ["/usr/bin/env is what?", "/tmp is what?"]
    assert all(text in chat.notes for text in ("did you mean /save?", "/nope is not", "takes nothing"))


def test_a_block_keeps_its_lines(talk):
    assert talk('"""', "def f():", "", "  /exit", '"""').prompts == [["def f():\n\n  /exit"]]


def test_the_system_message(talk):
    chat = talk("/system Be a pirate.", "A", "/system", '/system ""', "/clear", "B", '/set system "Hm"', "C")
    assert [prompt[0] for prompt in chat.prompts] == ["Be a pirate.", "B", "Hm"]
    assert "Be a pirate.\n" in chat.notes


@pytest.mark.parametrize(
    ("lines", "changes"),
    [
        (["temp 0", "top-k=5", "max_tokens = 2"], {"temperature": 0, "top_k": 5, "max_tokens": 2}),
        (["parameter num_predict 3", "nothink", "stats"], {"max_tokens": 3, "think": False, "stats": True}),
        (["temp 0", "temperature default", 'stop "a b"'], {"stop": ("a b",)}),
    ],
)
def test_set(talk, small, lines, changes):
    chat = talk(*(f"/set {line}" for line in lines), "Hi")
    assert chat.settings == small.settings.changed(changes)
    assert chat.latest.tokens == small.generate("Hi", **changes).tokens


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("/set temp warm", "temperature must be a number"),
        ("/set temprature 1", "did you mean temperature"),
        ("/set parameter num_ctx 8192", "restart with --context"),
        ("/set seed", "give a value"),
        ("/set draft mtp", "mtp"),
        ("/set raw_prompt", "does not work in a chat"),
        ("/retry", "no reply to retry"),
        ("/undo", "nothing to undo"),
        ("/read absent.txt", "cannot read absent.txt"),
        ("/load absent", "no saved chat 'absent'"),
        ("/save .", "is a folder"),
        ("/read \x1b[200~a\0b\x1b[201~", "null character"),
        ("/save", "give the chat a name"),
        ("/save " + "n" * 300, "cannot write"),
    ],
    ids=range(14),
)
def test_a_mistake_is_named_and_changes_nothing(talk, line, cause):
    chat = talk(line, "Hi")
    assert cause in chat.notes.partition("error: ")[2]
    assert (chat.changes, chat.prompts) == ({}, [["Hi"]])


def test_retry_and_undo(talk, small):
    chat = talk("A", "B", "/undo", "/retry", "/retry", "/stats")
    assert chat.prompts[2:] == [["A"], ["A"]]
    assert [turn.text for turn in chat.turns] == ["A", small.generate("A", seed=3).text]
    assert "of 200 tokens" in chat.notes


def test_a_file_goes_with_the_next_message(talk, tmp_path):
    (tmp_path / "my notes.md").write_text("```\né\n```\n", "utf-16", newline="\r\n")
    (tmp_path / "big.txt").write_text("x" * 300)
    spaced = '"my notes.md"' if sys.platform == "win32" else "my\\ notes.md"
    chat = talk(f"/read {spaced} big.txt", "/read my notes.md", "/undo", "Sum up.", "More.")
    assert chat.prompts[0] == ["This is my notes.md:\n````\n```\né\n```\n````\n\nSum up."]
    assert (chat.prompts[1][-1], "with big.txt, the next message takes" in chat.notes) == ("More.", True)


def test_a_message_that_cannot_fit_costs_no_earlier_turn(talk):
    chat = talk("A", "x" * 300, "B")
    assert (chat.prompts[-1][::2], "send less" in chat.notes) == (["A", "B"], True)


def test_a_reply_that_ran_out_of_context_is_retried_with_more_room(talk):
    chat = talk("x" * 80, "/set max_tokens 100", "B", "/retry")
    assert "/retry makes more room" in chat.notes
    assert (chat.prompts[-1], len(chat.latest.tokens), len(chat.turns)) == (["B"], 100, 4)


def test_a_saved_chat_comes_back_whole(talk, tmp_path):
    (tmp_path / "a.txt").write_text("a")
    first = talk("/system Sé breve", "/set temp 0.2", "Hi", "/read a.txt", "/save trip", "/save ./copy.json")
    for name in ("trip", "copy.json"):
        second = talk(f"/load {name}")
        for part in ("turns", "system", "settings", "files"):
            assert getattr(second, part) == getattr(first, part)
    assert is_private(saved.locate("trip"))
    assert "Saved chats: trip" in talk("/load").notes


def test_nothing_is_replaced_without_asking(talk):
    talk("A", "/save trip", "B", "/save")
    assert len(saved.read(saved.locate("trip")).turns) == 4
    assert talk("C", "/save trip", "n", "/load trip", "n").turns[0].text == "C"
    assert talk("C", "/load trip", "y").turns[0].text == "A"
    talk("D", "/save trip", "y")
    assert saved.read(saved.locate("trip")).turns[0].text == "D"


def test_a_failed_save_leaves_the_earlier_one(talk, monkeypatch):
    def full(descriptor):
        raise OSError("No space left on device")

    talk("A", "/save trip")
    monkeypatch.setattr(os, "fsync", full)
    assert "No space" in talk("/load trip", "B", "/save").notes
    assert [len(saved.read(path).turns) for path in saved.folder().iterdir()] == [2]


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"version": 2}, "has version 2"),
        ([], "damaged"),
        ({"version": 1, "model": "m", "turns": [{"role": "tool"}]}, "damaged"),
        ({"version": 1, "model": "m", "turns": [], "settings": {"threads": 1}}, "setting is left out"),
    ],
)
def test_a_file_that_is_not_as_it_was_saved(talk, tmp_path, record, cause):
    (tmp_path / "odd.json").write_text(json.dumps(record))
    assert cause in talk("/load odd.json").notes
