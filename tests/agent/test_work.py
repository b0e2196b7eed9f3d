"""The command, with a model whose words are scripted."""

import io
import json
import os
import re
import signal
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from forerun.agent import commands, fitness
from forerun.agent.history import Conversation
from forerun.agent.instructions import ProjectInstructions
from forerun.agent.window import shrink
from forerun.cli import _execute
from forerun.generation import chat
from forerun.text.tools import Call, Turn
from tests.support.chats import TEMPLATES, chat_folder, spelled
from tests.support.command import Terminal
from tests.support.scripted import Scripted
from tests.support.system import WINDOWS, is_private, needs_links, user_folders_at, windows_lacks

READ = ("read_file", {"path": "a.py"})
EDIT = ("edit_file", {"path": "a.py", "old": "1", "new": "2"})
RUN = ("run_command", {"command": "type a.py > ran" if commands._USES_CMD else "cat a.py > ran"})

READING = "\x1b[?2004h"
"""What prompt_toolkit prints as it starts to read a line."""


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {name: chat_folder(name, tmp_path_factory.mktemp("agent")) for name in TEMPLATES}


@pytest.fixture
def root(tmp_path, monkeypatch):
    for variable in user_folders_at(tmp_path / "state").items():
        monkeypatch.setenv(*variable)
    (root := tmp_path / "project").mkdir()
    (root / "a.py").write_text("x = 1\n")
    return root


@pytest.fixture
def agent(folders, root, monkeypatch, capsys):
    """Runs the command in this process. A line of the script is text, or a list of calls."""
    real = chat.ChatModel

    def run(*arguments, script=(), typed="", dialect="smollm2"):
        scripts = []

        def scripted(*arguments):
            scripts.append(Scripted(model := real(*arguments)))
            scripts[0].lines += [
                line if isinstance(line, str) else spelled(dialect, *line) for line in script
            ]
            return model

        monkeypatch.setattr(chat, "ChatModel", scripted)
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(typed.encode())))
        common = ["agent", "-m", folders[dialect], "-t", 1, "-C", root, "--nothink"]
        status = _execute([*map(str, (*common, *arguments))])
        out, err = capsys.readouterr()
        return SimpleNamespace(status=status, out=out, err=err, prompts=scripts and scripts[0].prompts)

    return run


@pytest.mark.parametrize("dialect", TEMPLATES)
def test_a_task(agent, root, dialect):
    done = agent("-p", "Bump x.", script=[[READ], [EDIT], [RUN], "Done."], typed="y\nYes\n", dialect=dialect)
    assert (done.status, done.out, (root / "ran").read_text()) == (0, "Done.\n", "x = 2\n")
    assert "-x = 1\n+x = 2\nWrite a.py? [y/N]" in done.err
    assert f"$ {RUN[1]['command']}\nRun it? [y/N]" in done.err
    assert all(text in done.prompts[-1] for text in ("x = 1", "a.py is changed", "[exit status 0]"))


@pytest.mark.parametrize("typed", ["n\ny\n", "\n", ""])
@pytest.mark.parametrize("calls", [[EDIT, RUN], [RUN, EDIT]])
def test_nothing_happens_without_consent(agent, root, typed, calls):
    assert agent("-p", "Bump x.", script=[calls], typed=typed).status == 1
    assert ([path.name for path in root.iterdir()], (root / "a.py").read_text()) == (["a.py"], "x = 1\n")
    [prompt] = agent("--continue", "-p", "Why?", script=["Sorry."]).prompts
    assert prompt.index("declined") < prompt.index("Not carried out") < prompt.index("Why?")


def test_yes_skips_the_question_but_not_the_walls(agent, root):
    outside = ("write_file", {"path": "../b.py", "content": ""})
    done = agent("--yes", script=[[outside, EDIT], "Done."], typed="\ufeffThe task, from stdin.\r\n")
    assert (done.status, (root / "a.py").read_text(), (root / "../b.py").exists()) == (0, "x = 2\n", False)
    assert ("+x = 2" in done.err, "[y/N]" in done.err) == (True, False)
    assert "Error: ../b.py is outside the workspace" in done.prompts[-1]


def test_the_files_that_a_task_names_are_shown_with_it(agent, root):
    (root / "../outside.txt").write_text("SECRET")
    [prompt] = agent("-p", "Is ../outside.txt or none.py like `a.py`?", script=["No."]).prompts
    assert ("x = 1" in prompt, "SECRET" in prompt) == (True, False)
    assert "Is ../outside.txt" in agent("--list").out


def test_the_projects_instructions_are_followed_from_the_top_of_the_checkout_down(agent, root):
    (root.parent / ".git").mkdir()
    (root / "lib").mkdir()
    (root / "lib/b.py").write_text("y = 1\n")
    for folder, rule in ((root.parent, "TOP"), (root, "OWN"), (root / "lib", "DEEP")):
        (folder / "AGENTS.md").write_text(f"{rule} RULE\n", "utf-16")
    look = [("read_file", {"path": "lib/b.py"})]
    done = agent("-p", "Go.", script=[look, look, "Done."])
    assert re.findall(r"(\w+) RULE", done.prompts[0]) == ["TOP", "OWN"]
    assert re.findall(r"(\w+) RULE", done.prompts[-1]) == ["TOP", "OWN", "DEEP"]
    assert f"following {Path('../AGENTS.md')}\n" in done.err
    assert agent("--continue", "-p", "More.", script=["Yes."]).prompts[0].count("OWN RULE") == 1
    (root / "AGENTS.md").write_text("NEW RULE")
    assert "NEW RULE" in agent("--continue", "-p", "More.", script=["Yes."]).prompts[0]


@needs_links
def test_instructions_that_are_left_out_are_named(root):
    (root / "../AGENTS.md").write_text("Outside any checkout.")
    (root / "AGENTS.md").symlink_to(root / "../AGENTS.md")
    (root / "lib").mkdir()
    (root / "lib/AGENTS.md").write_text("x" * 50)
    notes = []
    text = ProjectInstructions(root, 20, notes.append).for_folder(root / "lib")
    assert text == "Follow these instructions from lib/AGENTS.md:\n" + "x" * 20
    assert ("only 20 of its 50" in notes[0], "AGENTS.md is left out" in notes[1]) == (True, True)


@pytest.mark.parametrize(("least", "warned"), [(fitness.MIN_PARAMETERS, True), (1000, False)])
def test_a_small_model_gets_a_warning(agent, monkeypatch, least, warned):
    monkeypatch.setattr(fitness, "MIN_PARAMETERS", least)
    assert ("is small for this job" in agent("-p", "Go.", script=["Done."]).err) == warned


def test_a_small_model_that_only_shows_a_change_is_reminded_once(agent, root, monkeypatch):
    shown = "```\nx = 2\n```"
    assert len(agent("-y", "-p", "Bump x.", script=[shown, [EDIT], shown]).prompts) == 3
    assert (root / "a.py").read_text() == "x = 2\n"
    stubborn = agent("-y", "-p", "Bump x.", script=[[EDIT], "Done.", shown])  # the edit fails now
    assert (stubborn.status, stubborn.prompts[-1].count("No file has been changed")) == (0, 1)
    monkeypatch.setattr(fitness, "MIN_PARAMETERS", 1000)
    assert len(agent("-p", "How?", script=[shown]).prompts) == 1


def test_piped_text_follows_the_task(agent):
    assert "Fix it.\n\nThe log." in agent("Fix", "it.", script=["Done."], typed="The log.\n").prompts[0]


def test_a_preview_cannot_hide_anything_from_the_user(agent):
    done = agent("-p", "Go.", script=[[("run_command", {"command": "true\r\x1b[2Kls"})]])
    assert "$ true\\r\\x1b[2Kls\n" in done.err


def test_a_reply_that_is_cut_off_runs_nothing(agent, root):
    done = agent("-p", "Go.", "--yes", "-n", 100, script=[[EDIT, RUN]])
    assert (done.status, "cut off" in done.err, (root / "a.py").read_text()) == (1, True, "x = 1\n")


@windows_lacks("kill command")
@pytest.mark.parametrize("name", ["SIGTERM", "SIGHUP"])
def test_a_command_ends_with_the_agent(agent, root, name, request):
    number = getattr(signal, name)
    request.addfinalizer(partial(signal.signal, number, signal.signal(number, signal.SIG_DFL)))
    line = f"echo $$ > pid; sleep 0.1; kill -{number:d} {os.getpid()}; exec sleep 600"
    with pytest.raises(SystemExit, match=str(128 + number)):
        agent("-y", "-p", "Wait.", script=[[("run_command", {"command": line})]])
    assert not psutil.pid_exists(int((root / "pid").read_text()))
    assert "stopped the work" in next(Conversation.saved(root)).turns[-1].text


def test_a_model_that_gets_nowhere_is_stopped(agent):
    assert "same calls" in agent("-p", "Go.", "--yes", script=[[RUN]] * 3).err
    assert (
        agent("-p", "Go.", script=[[READ]] * 3).err.count("read_file a.py") == 2
    )  # the grammar bars a third
    assert "after 2 steps" in agent("-p", "Go.", "--max-steps", 2, script=[[READ]] * 2).err


def test_an_edit_that_the_model_repeats_is_made_once(agent, root):
    append = ("edit_file", {"path": "a.py", "old": "1", "new": "1 + y"})
    assert agent("-p", "Go.", "--yes", script=[[append], [append], "Done."]).status == 0
    assert (root / "a.py").read_text() == "x = 1 + y\n"


def test_the_user_is_told_of_an_edit_that_did_nothing(agent):
    idle = ("edit_file", {"path": "a.py", "old": "1", "new": "1"})
    done = agent("-y", "-p", "Bump x.", script=[[idle], [EDIT], [EDIT], "Done."])
    assert "edit_file a.py\n  no change\n" in done.err
    assert "edit_file a.py\n  just done, and not repeated\n" in done.err


def test_resuming(agent, root, tmp_path):
    assert "no conversation to continue" in agent("--continue", "-p", "Go.").err
    first = agent("-p", "First task.", script=[[READ], "It is 1."])
    agent("-p", "Second task.", script=["Other."])
    _, older = agent("--list").out.splitlines()
    name = older.removesuffix("  First task.")
    [prompt] = agent("--resume", name, "-p", "More.", script=["Yes."]).prompts
    assert prompt.startswith(first.prompts[-1] + "It is 1.")
    assert "More." in agent("--continue", "-p", "Last.", script=["Yes."]).prompts[0]

    [file] = (tmp_path / "state").rglob(f"{name}.json")
    assert is_private(file)
    assert "belongs to" in agent("--resume", name, "-C", tmp_path, "-p", "Go.").err
    assert "no conversation" in agent("--resume", "../x", "-p", "Go.").err
    record = json.loads(file.read_text())
    for text, cause in (
        ("{", "damaged"),
        (record | {"turns": [{}]}, "damaged"),
        (record | {"version": 2}, "version 2"),
    ):
        file.write_text(json.dumps(text))
        assert cause in agent("--resume", name, "-p", "Go.").err
    assert agent("--list").out.count("\n") == 1


def test_two_agents_that_continue_at_once_both_keep_their_turns(agent, root, monkeypatch):
    agent("-p", "First task.", script=["One."])
    other, save = next(Conversation.saved(root)), Conversation.save

    def overtaken(self):
        monkeypatch.setattr(Conversation, "save", save)
        other.turns.append(Turn("user", "The other's task."))
        other.save()
        save(self)

    monkeypatch.setattr(Conversation, "save", overtaken)
    done = agent("--continue", "-p", "My task.", script=["Mine."])
    other.turns.append(Turn("assistant", "The other's."))
    other.save()
    texts = {each.id: [turn.text for turn in each.turns[2:]] for each in Conversation.saved(root)}
    assert texts.pop(other.id) == ["First task.", "One.", "The other's task.", "The other's."]
    [(new_id, mine)] = texts.items()
    assert mine == ["First task.", "One.", "My task.", "Mine."]
    assert f"continues as {new_id}" in done.err


def test_a_conversation_from_the_first_release_opens_whole(agent, root, tmp_path):
    record = json.loads((Path(__file__).parents[1] / "data/released/agent-conversation.json").read_text())
    (folder := tmp_path / "state/forerun" / ("forerun" if WINDOWS else "") / "conversations").mkdir(
        parents=True
    )
    (folder / "old.json").write_text(json.dumps(record | {"workspace": str(root)}))
    [prompt] = agent("--resume", "old", "-p", "More.", script=["Yes."], dialect="qwen3").prompts
    assert all(text in prompt for text in ("Bump x in a.py, s'il vous plaît.", "a.py is changed", "Done."))
    assert json.loads((folder / "old.json").read_text())["turns"][:-2] == record["turns"]


def test_a_full_context_drops_old_results_but_the_file_keeps_them(agent, root):
    for number in range(6):
        (root / f"{number}.txt").write_text(f"<{number}>" * 150)
    reads = [[("read_file", {"path": f"{number}.txt"})] for number in range(6)]
    done = agent("-p", "THE TASK", script=[*reads, "Done."])
    assert (done.status, "context is full" in done.err) == (0, True)
    assert [text in done.prompts[-1] for text in ("THE TASK", "<5><5>", "<0><0>")] == [True, True, False]
    assert "<0><0>" in next(Conversation.saved(root)).turns[4].text
    assert agent("--continue", "-p", "More.", script=["Yes."]).status == 0
    assert "leaves no room" in agent("--continue", "-p", "x" * 5000).err
    assert next(Conversation.saved(root)).turns[-1].text == "Yes."


@given(st.lists(st.integers(-1, 2), max_size=12), st.integers(300, 4500))
def test_what_is_left_of_a_conversation_is_still_one(steps, limit):
    turns = [Turn("system", "s"), Turn("user", "u" * 50)]
    for number, calls in enumerate(steps):
        made = [Call(f"{number}.{k}", "f", {}) for k in range(calls)]
        turns.append(Turn("user" if calls < 0 else "assistant", f"{number:50}", calls=made))
        turns += [Turn("tool", "r" * 400, call_id=call.id) for call in made]

    def count(turns):
        return sum(len(turn.text) for turn in turns)

    kept = shrink(turns, count, limit)
    assert count(kept) <= limit
    assert [turn.role for turn in kept[:2]] == ["system", "user"]
    assert [turn for turn in turns if turn.role == "user"][-1] in kept
    assert [c.id for turn in kept for c in turn.calls] == [t.call_id for t in kept if t.role == "tool"]
    assert kept == turns or count(turns) > limit * 2 // 3


def test_on_a_terminal(folders, root):
    with Terminal("agent", "-m", folders["smollm2"], "-t", 1, "-C", root, "-n", 5, "--temp", 0) as terminal:
        terminal.until(READING)
        terminal.type("Hello\r")
        terminal.until("cut off")
        terminal.until(READING)
        terminal.type("/exit\r")
        assert f"--resume {next(Conversation.saved(root)).id}" in terminal.until(None)
        assert terminal.process.wait() == 0
