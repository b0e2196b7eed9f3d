"""`--help`, and completion in a shell."""

import re
import shlex
from types import SimpleNamespace

import pytest
import typer

from forerun.cli import _execute, app, main
from forerun.cli.help import EXAMPLES
from forerun.weights import store


def test_the_everyday_flags_come_first_and_none_is_missing(capsys):
    assert _execute(["run", "--help"]) == 0
    shown = capsys.readouterr().out
    assert re.findall(r"^(\w+).*:$", shown, re.MULTILINE)[:3] == ["Examples", "Arguments", "Options"]
    everyday = shown.partition("\nOptions:")[2].partition("\n\n")[0]
    assert [flag in everyday for flag in ("--temp", "--ctx", "--system", "--rollback")] == [1, 1, 1, 0]
    options = typer.main.get_command(app).commands["run"].params
    assert {flag for each in options for flag in each.opts if flag[0] == "-"} <= set(
        re.split(r"[\s,]", shown)
    )


@pytest.mark.parametrize("line", sorted({line for examples in EXAMPLES.values() for line, _ in examples}))
def test_the_examples_parse(line):
    name, *arguments = shlex.split(line.partition("forerun ")[2])
    assert typer.main.get_command(app).commands[name].make_context(name, arguments).args == []


@pytest.mark.parametrize(
    ("line", "offered"),
    [
        ("forerun ru", ["run"]),
        ("forerun run --tempe", ["--temperature"]),
        ("forerun run --backend c", ["cpu", "cuda"]),
        ("forerun run own", ["owner/repo:Q8_0"]),
        ("forerun serve -m own", ["owner/repo:Q8_0"]),
        ("forerun run smollm3", ["smollm3"]),
        ("forerun run ./mod", []),
    ],
)
def test_completion(monkeypatch, capsys, line, offered):
    stored = [SimpleNamespace(name=name) for name in ("owner/repo:Q8_0", "owner/$(odd)")]
    monkeypatch.setattr(store, "stored_models", lambda: stored)
    monkeypatch.setenv("_FORERUN_COMPLETE", "complete_bash")
    monkeypatch.setenv("COMP_WORDS", line)
    monkeypatch.setenv("COMP_CWORD", str(line.count(" ")))
    with pytest.raises(SystemExit, match="0"):
        main()
    words = capsys.readouterr().out.split()
    assert [word for word in words if not word.startswith("smollm3:")] == offered
