"""The manual, against the code: its examples run, and what it names exists."""

import ast
import re
import shlex
import textwrap
from pathlib import Path

import pytest
import typer
from huggingface_hub import snapshot_download
from markdown_it import MarkdownIt

import forerun
from forerun.cli import app
from forerun.cli.foreign import ADVICE
from forerun.config.settings import Settings
from forerun.contracts.sampling import Sampling
from forerun.engine import Engine
from tests.support.engines import EVERYTHING, answer, new_backend, random_tokens
from tests.support.tiny import tiny_folder, tiny_model
from tools import settings_page

ROOT = Path(__file__).resolve().parents[2]
README, DOCS = ROOT / "README.md", ROOT / "docs"
SOURCE = ROOT / "src/forerun"
PAGES = [README, *sorted(DOCS.glob("*.md"))]


def blocks(page):
    return MarkdownIt().enable("table").parse(page.read_text("utf-8"))


def fenced(page, language):
    return [block.content for block in blocks(page) if block.type == "fence" and block.info == language]


def inline(page, *kinds):
    return [span for block in blocks(page) for span in block.children or () if span.type in kinds]


def links(page):
    targets = (span.attrGet("href") or span.attrGet("src") for span in inline(page, "link_open", "image"))
    return [target for target in targets if "://" not in target]


def anchors(page):
    parsed = blocks(page)
    titles = (parsed[at + 1].content for at, block in enumerate(parsed) if block.type == "heading_open")
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.stem)


def test_the_settings_page_is_current():
    assert settings_page.PAGE.read_text("utf-8") == settings_page.page(), "run tools/settings_page.py"


def test_the_example_settings_file_is_read(tmp_path, monkeypatch):
    [example] = fenced(DOCS / "settings.md", "toml")
    (tmp_path / "forerun.toml").write_text(example)
    monkeypatch.chdir(tmp_path)
    assert Settings.resolve().context == 8192


def test_the_readme_links_every_page():
    assert {ROOT / link.partition("#")[0] for link in links(README)} >= {*PAGES} - {README}


@each(PAGES)
def test_links_lead_somewhere(page):
    for link in links(page):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


@each(PAGES)
def test_named_source_files_exist(page):
    for path in re.findall(r"(?<![\w/.])\w+/[\w/]+\.(?:py|sh)\b", page.read_text("utf-8")):
        assert (ROOT / path).exists() or (SOURCE / path).exists(), path


@each([page for page in PAGES if fenced(page, "py")])
def test_excerpts_are_in_the_files_that_they_name(page):
    for excerpt in fenced(page, "py"):
        comment, code = excerpt.split("\n", 1)
        path = comment.removeprefix("# ")
        text = ((ROOT if path.startswith("tests/") else SOURCE) / path).read_text("utf-8")
        assert any(textwrap.indent(code, indent) in text for indent in ("", "    ")), excerpt


def test_the_messages_to_troubleshoot_are_the_products():
    nodes = (node for file in SOURCE.rglob("*.py") for node in ast.walk(ast.parse(file.read_bytes())))
    strings = "\n".join(str(node.value) for node in nodes if isinstance(node, ast.Constant))
    symptoms = re.findall(r"^\| [^|]*", (DOCS / "troubleshooting.md").read_text("utf-8"), re.MULTILINE)
    messages = re.findall("`(.*?)`", "".join(symptoms))
    assert messages
    assert [message for message in messages if message not in strings] == []


def command_lines(page):
    """The arguments of each `forerun` command in a shell example."""
    for example in fenced(page, "sh"):
        for line in example.replace("\\\n", " ").splitlines():
            if found := re.match(r"(?:.*\| |\w+=\S+ )*forerun ([^>|]*)", line):
                yield shlex.split(found[1], comments=True)


@each([page for page in PAGES if any(command_lines(page))])
def test_command_lines_parse(page):
    for arguments in command_lines(page):
        command = typer.main.get_command(app)
        while hasattr(command, "commands"):
            command = command.commands[arguments.pop(0)]
        assert command.make_context("forerun", arguments).args == []


def test_the_refused_flags_are_listed():
    _, table = (DOCS / "migrating.md").read_text("utf-8").split("## Refused flags")
    first_cells = "".join(re.findall(r"^\| `[^|]*", table, re.MULTILINE))
    assert re.findall("`(.*?)`", first_cells) == list(ADVICE)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_folder("qwen2", tmp_path_factory.mktemp("manual") / "tiny")


def run_examples(page, **names):
    for example in fenced(page, "python"):
        exec(compile(example, f"an example in {page.name}", "exec"), names)
    return names


@each([page for page in PAGES if fenced(page, "python")])
def test_python_examples_run(page, folder, monkeypatch, capsys):
    """In order, with a tiny model in place of the default one. A page that loads none is given `llm`."""
    monkeypatch.setenv("FORERUN_MODEL", str(folder))
    monkeypatch.setenv("FORERUN_MAX_TOKENS", "16")
    source = "".join(fenced(page, "python"))
    for repository in re.findall(r'forerun\.load\("(.+?)"', source):
        try:
            snapshot_download(repository, allow_patterns=["*.json", "model.safetensors"])
        except OSError as error:
            pytest.skip(f"{repository} cannot be downloaded: {error}")
    if "forerun.load(" in source:
        run_examples(page)
    else:
        with forerun.load() as llm:
            run_examples(page, forerun=forerun, llm=llm)
    printed = capsys.readouterr().out
    assert bool(printed) == ("print(" in source)
    assert ("too long: " in printed) == (page.name == "python.md")


def test_the_example_drafter_drafts():
    drafter, backend = run_examples(DOCS / "contributing.md")["EchoDrafter"](), new_backend("reference")
    model, prompt = tiny_model(backend, "qwen2"), random_tokens(9)
    plain, drafted = (
        answer(
            Engine(backend, model, context=64, drafters=drafters), prompt, Sampling(), 12, policy=EVERYTHING
        )
        for drafters in ([], [drafter])
    )
    assert drafted.output == plain.output
    assert drafted.stats.proposed > 0
