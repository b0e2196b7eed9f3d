"""What the model can do. A call first becomes an `Action`, so that the user can be asked beforehand."""

import io
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from forerun.agent.commands import SHELL_NAME, check_command, run_command
from forerun.agent.diff import unified_diff
from forerun.agent.feedback import changed_lines, nearest_passage, syntax_error
from forerun.agent.workspace import ToolError, Workspace
from forerun.text.tools import Tool

MAX_MATCH_CHARACTERS = 200
MAX_ECHO_CHARACTERS = 1_000

_BREAK = r"(?:\r\n|\r(?!\n)|(?<!\r)\n)"


def _tool(name: str, description: str, required: int, **arguments: str) -> Tool:
    """The first `required` arguments must be given. All are strings, but for `line`."""
    properties = {
        key: {"type": "integer" if key == "line" else "string", **({"description": says} if says else {})}
        for key, says in arguments.items()
    }
    schema = {"type": "object", "properties": properties, "required": list(arguments)[:required]}
    return Tool(name, description, schema, strict=True)


TOOLS = (
    _tool("read_file", "Show a file.", 1, path="", line="The first line to show."),
    _tool("list_files", "List the files in a folder and below it.", 0, path=""),
    _tool("search_files", "Find the lines that hold some text.", 1, text="", path=""),
    _tool("write_file", "Create a file, or replace all of it.", 2, path="", content="The whole new file."),
    _tool(
        "edit_file",
        "Replace one passage of a file.",
        3,
        path="",
        old="Whole lines, exactly as the file has them.",
        new="The lines that take their place, with their indentation.",
    ),
    _tool("run_command", f"Run a {SHELL_NAME} command.", 1, command=""),
)
LOOKING = {"read_file", "list_files", "search_files"}


class Action(NamedTuple):
    perform: Callable[[], str]
    """Returns what the model is told."""
    question: str = ""
    """Empty if it changes nothing, and so needs no consent."""
    preview: str = ""


def _lines(text: str) -> list[str]:
    """Split only at newlines, which are kept."""
    return io.StringIO(text, newline="\n").readlines()


def _line_ending(text: str) -> str:
    """The commonest."""
    counts = Counter(re.findall(_BREAK, text))
    return max("\n", "\r\n", "\r", key=counts.__getitem__)


def _ended_like(model: str, text: str) -> str:
    ending = _line_ending(model)
    return text if ending == "\n" else re.sub(_BREAK, ending, text)


def _places(text: str, passage: str) -> list[re.Match[str]]:
    """The first two. Models are shown plain newlines, and tend to drop the spaces before them."""
    *lines, last = re.split(_BREAK, passage)
    exact = "".join(re.escape(line) + _BREAK for line in lines)
    loose = "".join(re.escape(line.rstrip(" \t")) + r"(?<![ \t])[ \t]*" + _BREAK for line in lines)
    for start in (exact, loose):
        pattern = re.compile(start + re.escape(last))
        if first := pattern.search(text):
            return [*filter(None, (first, pattern.search(text, first.start() + 1)))]
    return []


def _diff(name: str, before: str | None, after: str) -> str:
    ending = "\r" if _line_ending(before or "") == "\r" else "\r\n"
    old, new = (_lines(text.replace(ending, "\n")) for text in (before or "", after))
    return unified_diff("/dev/null" if before is None else name, name, old, new)


class Toolbox:
    """`limit` is the most characters in a result."""

    def __init__(self, workspace: Workspace, limit: int) -> None:
        self.workspace, self.limit = workspace, limit
        self._seen: set[Path] = set()
        self._unparsable: tuple[str, str] | None = None  # the latest write that was refused for its syntax

    def plan(self, name: str, arguments: Mapping[str, Any]) -> Action:
        """For a call that follows one of `TOOLS`. This and `perform` raise ToolError or OSError."""
        action: Action = getattr(self, f"_{name}")(**arguments)
        return action

    def _read_file(self, path: str, line: float = 1) -> Action:
        def read() -> str:
            file = self.workspace.locate(path)
            lines, first = _lines(self.workspace.text(file)), max(1, int(line))
            self._seen.add(file)
            if first > len(lines):
                return f"[{path} has {len(lines)} lines]"
            shown = list(self._within_limit(lines[first - 1 :]))
            last = first + len(shown) - 1
            rest = f"\n[lines {first} to {last} of {len(lines)}; read on with line={last + 1}]"
            return "".join(shown) + rest * (last < len(lines))

        return Action(read)

    def _list_files(self, path: str = ".") -> Action:
        start = self.workspace.locate(path)
        return Action(lambda: self.listing(map(self.workspace.name_of, self.workspace.files(start))))

    def _search_files(self, text: str, path: str = ".") -> Action:
        def matches(start: Path) -> Iterator[str]:
            for file in self.workspace.files(start):
                try:
                    lines = _lines(self.workspace.text(file))
                except (ToolError, OSError):
                    continue
                for number, line in enumerate(lines, 1):
                    if text.lower() in line.lower():
                        name = self.workspace.name_of(file)
                        yield f"{name}:{number}: {line.strip()[:MAX_MATCH_CHARACTERS]}"

        if not text:
            raise ToolError("the text to find is empty")
        start = self.workspace.locate(path)
        return Action(lambda: self.listing(matches(start)))

    def _write_file(self, path: str, content: str) -> Action:
        file = self.workspace.locate_writable(path)
        if not file.exists():
            return self._change(path, None, content)
        before = self._editable(file)
        if before.strip() and file not in self._seen:
            raise ToolError(f"{path} exists, and all that it holds would be lost; read it first")
        content = _ended_like(before, content)
        return self._change(path, before, "\ufeff" * before.startswith("\ufeff") + content.lstrip("\ufeff"))

    def _edit_file(self, path: str, old: str, new: str) -> Action:
        file = self.workspace.locate_writable(path)
        if not file.exists():
            raise ToolError(f"{path} does not exist; write_file creates a file")
        before = self._editable(file)
        if not old:
            raise ToolError("old is empty; give the passage to replace, or use write_file")
        if not (places := _places(before, old)):
            nearest = nearest_passage(before, old)[: self.limit]
            advice = f"the nearest passage is:\n{nearest}" if nearest else "copy it from the file exactly"
            raise ToolError(f"old is not in {path}; {advice}")
        if len(places) > 1:
            raise ToolError(f"old is in {path} more than once; give more of the text around it")
        start, end = places[0].span()
        new = _ended_like(places[0][0] if re.search(_BREAK, old) else before, new)
        return self._change(path, before, before[:start] + new + before[end:])

    def _run_command(self, command: str) -> Action:
        check_command(command)
        preview = "".join(f"$ {line}" for line in _lines(command + "\n"))
        return Action(lambda: run_command(command, self.workspace.root, self.limit), "Run it?", preview)

    def listing(self, entries: Iterable[str], limit: int | None = None) -> str:
        shown: list[str] = []
        size = 0
        for entry in entries:
            size += len(entry) + 1
            if size > (limit or self.limit):
                return "\n".join([*shown, "[there are more]"])
            shown.append(entry)
        return "\n".join(shown) or "[none]"

    def _within_limit(self, lines: list[str]) -> Iterator[str]:
        """At least one."""
        size = len(lines[0])
        yield lines[0] if size <= self.limit else lines[0][: self.limit] + " [the line goes on]"
        for line in lines[1:]:
            size += len(line)
            if size > self.limit:
                return
            yield line

    def _editable(self, file: Path) -> str:
        """With its mark and its line endings, so that what is not edited keeps its bytes."""
        data = self.workspace.contents(file)
        try:
            if b"\0" not in data:
                return data.decode()
        except UnicodeDecodeError:
            pass
        raise ToolError(f"{self.workspace.name_of(file)} is not UTF-8 text, so it cannot be changed safely")

    def _change(self, path: str, before: str | None, after: str) -> Action:
        if after == before:
            return Action(lambda: f"{path} is already like that, so nothing was changed.")
        file = self.workspace.locate(path)
        name = self.workspace.name_of(file)  # the user sees where a link leads
        self._check_syntax(name, before, after)
        diff = _diff(name, before, after)

        def write() -> str:
            self.workspace.replace(name, None if before is None else before.encode(), after.encode())
            if before is None:
                self._seen.add(file)
                return f"{name} is created."
            lines = changed_lines(diff, min(MAX_ECHO_CHARACTERS, self.limit))
            return f"{name} is changed." + f" It now reads:\n```\n{lines}\n```" * bool(lines)

        return Action(write, f"Write {name}?", diff)

    def _check_syntax(self, name: str, before: str | None, after: str) -> None:
        """The same write is refused only once, since the project's syntax may be newer than the parser's."""
        if self._unparsable == (name, after) or not (problem := syntax_error(name, after)):
            return
        if not (before and syntax_error(name, before)):
            self._unparsable = name, after
            raise ToolError(f"{name} is not changed, because it would have a syntax error: {problem}")
