"""Command lines that were written for ds4 or lucebox either work or say what to do."""

import json
import re

import pytest
import typer

import forerun
from forerun.cli import _execute, app
from forerun.cli.foreign import ADVICE
from forerun.generation.chat import Query
from forerun.text.conversation import Turn
from tests.support.chats import chat_model
from tests.support.tiny import tiny_folder


def refusal(capsys, *arguments):
    assert _execute(list(arguments)) in (1, 2)
    printed = capsys.readouterr()
    assert (printed.out, printed.err.count("\n")) == ("", 1)
    return printed.err


def flags_of(*names):
    commands = typer.main.get_command(app).commands
    options = (option for name in names for option in commands[name].params)
    return {flag for option in options for flag in (*option.opts, *option.secondary_opts)}


@pytest.mark.parametrize("command", ["run", "serve", "agent", "bench sweep"])
def test_each_foreign_flag_gets_its_advice(capsys, command):
    for pattern, advice in list(ADVICE.items())[:: 1 if command == "serve" else 9]:
        flag = pattern.replace("*", "").replace("?", "k")
        assert refusal(capsys, *command.split(), f"{flag}=1") == f"error: Forerun has no {flag}: {advice}\n"


def test_advice_names_only_flags_that_exist():
    assert set(re.findall(r"--[a-z-]+", " ".join(ADVICE.values()))) <= flags_of("run", "serve", "agent")


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("run --mtp", "use --draft mtp"),
        ("run --mtp --temp 0", "use --draft mtp"),
        ("run -p Hi --mtp --dspark", "must be a file, a folder or owner/repo, not '--dspark'"),
        ("serve model.gguf", "a model goes after -m"),
        ("serve --draft drafts/dflash.gguf", "a file goes to --draft-model"),
        ("run -p --quality --tempp 1", "No such option"),
    ],
)
def test_flags_that_take_something_else_here(capsys, line, advice):
    assert advice in refusal(capsys, *line.split())


def test_think_max_reaches_the_template_unless_a_request_says_otherwise(tmp_path):
    template = "{{ raise_exception('<' ~ enable_thinking ~ ' ' ~ reasoning_effort ~ '>') }}"
    config = tiny_folder("llama", tmp_path) / "tokenizer_config.json"
    config.write_text(json.dumps({"chat_template": template}))
    turns = [Turn("user", "Hi")]
    with chat_model(tmp_path, backend="reference", think_max=True) as model:
        for ask, expected in [
            (lambda: model.generate("Hi"), "<True max>"),
            (lambda: model.generate("Hi", think=False), "<False >"),
            (lambda: model.count(Query(turns=turns)), "<True max>"),
            (lambda: model.count(Query(turns=turns, variables={"reasoning_effort": "low"})), "<True low>"),
        ]:
            with pytest.raises(forerun.PromptError, match=expected):
                ask()
