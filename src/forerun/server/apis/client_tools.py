"""Tools that a client runs, but that come without a schema, because their makers' models know them by heart.

Any other model must be shown each as a function.
"""

from collections.abc import Mapping
from typing import Any, NoReturn

from forerun.server.errors import RefusalError
from forerun.text.tools import Tool

_TEXT, _WHOLE = {"type": "string"}, {"type": "integer"}
_TEXTS = {"type": "array", "items": _TEXT}


def _tool(name: str, description: str, required: Mapping[str, Any], **optional: Any) -> Tool:
    """Strict, since the client has no schema of its own by which to refuse a call."""
    schema = {
        "type": "object",
        "properties": {**required, **optional},
        "required": list(required),
        "additionalProperties": False,
    }
    return Tool(name, description, schema, strict=True)


def _one_of(*words: str) -> dict[str, Any]:
    return {"type": "string", "enum": list(words)}


def custom_tool(name: str, description: str, grammar: Mapping[str, Any]) -> Tool:
    """OpenAI's tool of free text, which may have a grammar."""
    syntax, definition = grammar.get("syntax", "lark"), grammar.get("definition", "")
    if syntax not in ("lark", "regex") or not isinstance(definition, str):
        raise RefusalError(
            f"the grammar of the tool {name:.140} needs a definition, and the syntax lark or regex"
        )
    return Tool.free_text(name, description, syntax if definition else "text", definition)


def refuse_seeing_tool(kind: str) -> NoReturn:
    raise RefusalError(f"the tool {kind:.60} works through pictures, and this model reads only text")


OPENAI = {
    "shell": _tool(
        "shell",
        "Run shell commands, one after another. Returns what each printed, and its exit code.",
        {"commands": _TEXTS},
        timeout_ms=_WHOLE,
        max_output_length=_WHOLE,
    ),
    "local_shell": _tool(
        "local_shell",
        'Run a program. `command` is the program and its arguments, such as ["bash", "-lc", "ls src"].',
        {"command": _TEXTS},
        working_directory=_TEXT,
        timeout_ms=_WHOLE,
        env={"type": "object", "additionalProperties": _TEXT},
    ),
    "apply_patch": _tool(
        "apply_patch",
        "Create, change or delete one file. For create_file, `diff` is the file's lines, each after a +. "
        "For update_file, it is hunks. A hunk starts with a line of @@, and each of its lines starts with "
        "a space (kept), a - (removed) or a + (added). delete_file takes no diff.",
        {"type": _one_of("create_file", "update_file", "delete_file"), "path": _TEXT},
        diff=_TEXT,
    ),
}
"""By their type, which is also their name."""

_EDITS = ("view", "create", "str_replace", "insert")
_EDITING = (
    "`view` shows a file, or the lines in `view_range`, or lists a folder. `create` writes `file_text`. "
    "`str_replace` replaces `old_str`, which must occur exactly once, with `new_str`. "
    "`insert` puts `{inserted}` after the line `insert_line`, where 0 is the top."
)
_EDIT_FIELDS = {
    "view_range": {"type": "array", "items": _WHOLE, "minItems": 2, "maxItems": 2},
    "file_text": _TEXT,
    "old_str": _TEXT,
    "new_str": _TEXT,
    "insert_line": _WHOLE,
}


def _text_editor(version: str) -> Tool:
    undoes, inserted = version < "20250429", "new_str" if version < "20250728" else "insert_text"
    undo = " `undo_edit` takes back the file's last change." if undoes else ""
    return _tool(
        "str_replace_editor" if undoes else "str_replace_based_edit_tool",
        f"Read and change files. {_EDITING.format(inserted=inserted)}{undo}",
        {"command": _one_of(*_EDITS, *["undo_edit"] * undoes), "path": _TEXT},
        **_EDIT_FIELDS | {inserted: _TEXT},
    )


_ANTHROPIC = {
    "bash": _tool(
        "bash",
        "Run `command` in a bash session that keeps its state between calls, or `restart` the session.",
        {},
        command=_TEXT,
        restart={"type": "boolean"},
    ),
    "memory": _tool(
        "memory",
        "Keep notes in files under /memories, which outlast this conversation. View that folder before you "
        f"start a task. {_EDITING.format(inserted='insert_text')} `delete` removes `path`. "
        "`rename` moves `old_path` to `new_path`. Every other command takes a `path`.",
        {"command": _one_of(*_EDITS, "delete", "rename")},
        path=_TEXT,
        **_EDIT_FIELDS,
        insert_text=_TEXT,
        old_path=_TEXT,
        new_path=_TEXT,
    ),
    "wait": _tool(
        "wait", "Wait until a call that is still running has a result.", {}, timeout_seconds=_WHOLE
    ),
}


def anthropic_tool(kind: str) -> Tool | None:
    """The tool of a type such as `bash_20250124`. None for a hosted one."""
    family, _, version = kind.rpartition("_")
    if family in ("computer", "computer_toolset", "browser_toolset"):
        refuse_seeing_tool(kind)
    return _text_editor(version) if family == "text_editor" else _ANTHROPIC.get(family)
