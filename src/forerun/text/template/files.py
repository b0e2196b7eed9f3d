"""Finds chat templates: in a model's folder, in a user's file, or among the built-in ones."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from forerun.contracts.errors import ModelError
from forerun.util.reading import read_text

MAX_CONFIG_BYTES = 16 << 20


class _BuiltIn(NamedTuple):
    marker: str
    """A token of the vocabularies that this template is for."""
    file: str
    is_tool_marker: bool = False
    """Then a model's own template that never writes the marker knows no tools, and this one takes them."""
    notice: str = ""
    """What the user should know before reading a reply."""


_BASE_MODEL = (
    "has no chat template, so it is taken for a base model and prompted with plain questions and answers; "
    "it may run on after its answer (see --raw-prompt and --chat-template)"
)


_BUILT_IN = (
    _BuiltIn("\uff5cDSML\uff5c", "dsml.jinja", is_tool_marker=True),
    # Chat models with this vocabulary are published with a template, and base models without.
    _BuiltIn("<start_of_turn>", "transcript.jinja", notice=_BASE_MODEL),
    _BuiltIn("[SYSTEM_PROMPT]", "inst.jinja"),
)


def read_object(path: Path) -> dict[str, Any]:
    """An optional JSON file; empty if it is not there."""
    if not path.exists():
        return {}
    text = read_text(path, MAX_CONFIG_BYTES, ModelError)
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as problem:
        raise ModelError(f"{path} is not valid JSON: {problem}") from None
    if not isinstance(value, dict):
        raise ModelError(f"{path} must hold a JSON object")
    return value


def _by_name(entry: Any) -> dict[str, str]:
    """A `chat_template` entry is one template, a list of named ones, or an object of them by name."""
    if isinstance(entry, list):
        entry = {str(each.get("name")): each.get("template") for each in entry if isinstance(each, dict)}
    named = entry if isinstance(entry, dict) else {"default": entry}
    return {name: source for name, source in named.items() if source and isinstance(source, str)}


def folder_templates(folder: Path, config: Mapping[str, Any]) -> dict[str, str]:
    """Files of their own come before the entry in `config`, which is `tokenizer_config.json`."""
    templates = _by_name(
        config.get("chat_template")
        or read_object(folder / "chat_template.json").get("chat_template")
        or read_object(folder / "processor_config.json").get("chat_template")
    )
    files = [
        (name, folder / "additional_chat_templates" / f"{name}.jinja") for name in ("default", "tool_use")
    ]
    for name, path in [*files, ("default", folder / "chat_template.jinja")]:
        if path.exists():
            templates[name] = read_text(path, MAX_CONFIG_BYTES, ModelError)
    return {name: source for name, source in templates.items() if source}


def read_template(path: str | Path) -> str:
    """The source in a Jinja file, or in a JSON file with a `chat_template` entry."""
    path = Path(path).expanduser()
    if path.suffix.lower() == ".json" and path.exists():
        source = _by_name(read_object(path).get("chat_template")).get("default", "")
    else:
        source = read_text(path, MAX_CONFIG_BYTES, ModelError)
    if not source.strip():
        raise ModelError(f"{path} holds no chat template")
    return source


def with_built_in(
    templates: Mapping[str, str], has_token: Callable[[str], bool]
) -> tuple[Mapping[str, str], str]:
    """A model's templates, with a built-in one for what they lack if its vocabulary has the marker.

    Also a notice about that, which follows the model's name, or an empty one.
    """
    for marker, file, is_tool_marker, notice in _BUILT_IN:
        lacks_tools = is_tool_marker and not any(marker in source for source in templates.values())
        if has_token(marker) and (lacks_tools or not templates):
            source = (Path(__file__).with_name("built_in") / file).read_text(encoding="utf-8")
            return {"default": source, "tool_use": source, **templates}, notice
    return templates, ""
