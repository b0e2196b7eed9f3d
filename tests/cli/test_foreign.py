"""Command lines that were written for other engines either work or say what to do."""

import json
import re
import shlex

import pytest
import typer

import forerun
from forerun.cli import _execute, app
from forerun.cli.foreign import ADVICE
from forerun.config.compat import AUTOMATIC, PHRASES, SPELLINGS
from forerun.generation.query import Query
from forerun.text.tools import Turn
from tests.support.chats import chat_model
from tests.support.tiny import tiny_folder


@pytest.fixture(autouse=True, scope="module")
def commands_built_once():
    command = typer.main.get_command(app)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(typer.main, "get_command", lambda app: command)
        yield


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
        ("run -p Hi --mtp --dspark", "use --draft mtp"),
        ("run -p Hi --draft-model --dspark", "must be a file, a folder or owner/repo, not '--dspark'"),
        ("run model.gguf -mm vision.gguf", "Forerun has no -mm"),
        ("run -p Why is it so", "in quotes"),
        ("run --resume trip -p Hi", "takes no prompt"),
        ("run m Hi --json-schema {oops", "--json-schema is not JSON"),
        ("run m Hi --format yaml", "cannot read yaml"),
        ("create mine", "no Modelfiles"),
        ("-x", "a command comes first"),
        ("--nope", "No such option"),
        ("-m model.gguf", "a command comes first"),
        ("serve --draft drafts/dflash.gguf", "a file goes to --draft-model"),
        ("run -p --quality --tempp 1", "No such option"),
    ],
)
def test_flags_that_take_something_else_here(capsys, line, advice):
    assert advice in refusal(capsys, *line.split())


def parsed(line):
    name, *arguments = shlex.split(line)
    return typer.main.get_command(app).commands[name].make_context(name, arguments).params


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("run --max-tokens 5 --temperature 0 --context=64", "run -n 5 --temp 0 -c 64"),
        ("serve -ctk q8_0 -ctv=q4_0", "serve --cache-type-k q8_0 --cache-type-v q4_0"),
        ("run --ddtree --ddtree-budget 22", "run --tree-nodes 22"),
        ("serve --budget=16", "serve --tree-nodes=16"),
        ("run -hf a/b:Q8_0 --ctx-size=64 --n-predict 5 -s 1", "run -m a/b:Q8_0 -c 64 -n 5 --seed 1"),
        (
            "run -md d -f p -r a -r b -no-cnv",
            "run --draft-model d --prompt-file p --stop a --stop b --raw-prompt",
        ),
        ("run -n -1 -c 0 --seed -1 --threads=-1 --top-k 0", "run --top-k 0"),
        ("run -fa on -b 512 --jinja -fa m -cnv Hi", "run m Hi"),
        ("run m --keepalive 5m Hi --keepalive=-1", "run m Hi"),
        ("run -rea off", "run --nothink"),
        ("run m --think=false --nowordwrap --hidethinking", "run m --nothink --plain --hide-thinking"),
        ("run m --format json", """run m --json-schema '{"type": "object"}'"""),
        ("serve -np 4 --system-prompt -hf", "serve --sequences 4 --system=-hf"),
        ("run -n5 -c64 -sys x", "run -n 5 -c 64 --system x"),
    ],
)
def test_other_spellings_mean_the_same(theirs, ours):
    assert parsed(theirs) == parsed(ours)


def test_what_only_looks_like_another_engines_flag_is_kept():
    assert parsed("run -p --jinja")["prompt"] == "--jinja"
    assert list(parsed("run m -- -fa -ctk")["words"]) == ["-fa", "-ctk"]
    assert list(parsed("run m --think false")["words"]) == ["false"]


def test_a_needless_flag_is_not_dropped_in_silence(capsys):
    parsed("run --jinja -ub 512")
    assert "ignoring --jinja, -ub" in capsys.readouterr().err


def test_spellings_lead_to_flags_that_exist():
    own = flags_of("run", "serve")
    assert {*SPELLINGS.values(), *AUTOMATIC, *(words[0] for words in PHRASES.values() if words)} <= own
    assert not own & SPELLINGS.keys()


def test_a_prompt_is_not_taken_for_a_model(capsys):
    assert "the first argument names a model" in refusal(capsys, "run", "Why is the sky blue?")


def test_think_max_reaches_the_template_unless_a_request_says_otherwise(tmp_path):
    template = "{{ raise_exception('<' ~ enable_thinking ~ ' ' ~ reasoning_effort ~ '>') }}"
    config = tiny_folder("llama", tmp_path) / "tokenizer_config.json"
    config.write_text(json.dumps({"chat_template": template}))
    turns = [Turn("user", "Hi")]
    with chat_model(tmp_path, backend="reference", think_max=True) as model:
        for ask, expected in [
            (lambda: model.prepare(Query(chat="Hi")), "<True max>"),
            (lambda: model.prepare(Query(chat="Hi", options={"think": False})), "<False none>"),
            (lambda: model.count(Query(turns=turns)), "<True max>"),
            (lambda: model.count(Query(turns=turns, variables={"reasoning_effort": "low"})), "<True low>"),
        ]:
            with pytest.raises(forerun.PromptError, match=expected):
                ask()
