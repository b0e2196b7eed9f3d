"""What is done before and after the network, as sentence-transformers' files or a GGUF's keys describe it."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeAlias

from forerun.contracts.errors import ModelError
from forerun.models.common.fields import Fields
from forerun.models.common.rope import MAX_CONTEXT
from forerun.util.reading import read_text
from forerun.weights.checkpoint import Checkpoint
from forerun.weights.disk import quoted
from forerun.weights.folder import is_plain_name, read_json

Pooling: TypeAlias = Literal["mean", "cls", "last"]

MODULES = "modules.json"
MAX_MODULES_BYTES = 1 << 20

_GGUF_POOLINGS: dict[int, Pooling] = {0: "mean", 1: "mean", 2: "cls", 3: "last"}
"""0 is what the converter writes for a folder that names no pooling."""
_POOLINGS: dict[str, Pooling] = {
    "mean": "mean",
    "mean_tokens": "mean",
    "cls": "cls",
    "cls_token": "cls",
    "lasttoken": "last",
}


@dataclass(frozen=True)
class Pipeline:
    pooling: Pooling = "mean"
    """Of the tokens' hidden states: their mean, the first or the last."""
    normalised: bool = True
    """Vectors have length 1."""
    max_tokens: int | None = None
    """The longest input that it was trained for, where that is fewer than its positions."""
    prompt: str = ""
    """Put before every text."""
    lower_case: bool = False


def pooling_key(metadata: Mapping[str, Any]) -> str:
    return f"{metadata.get('general.architecture')}.pooling_type"


def has_pipeline(checkpoint: Checkpoint) -> bool:
    if checkpoint.format == "gguf":
        return bool(checkpoint.metadata.get(pooling_key(checkpoint.metadata)))
    return (checkpoint.path / MODULES).exists()


def read_pipeline(checkpoint: Checkpoint) -> Pipeline:
    if not has_pipeline(checkpoint):
        return Pipeline()
    if checkpoint.format != "gguf":
        return _from_folder(checkpoint.path)
    keys, key = Fields(checkpoint.metadata, str(checkpoint.path)), pooling_key(checkpoint.metadata)
    if keys.get(key) not in [*_GGUF_POOLINGS]:
        raise keys.bad(key, "1 (mean), 2 (CLS) or 3 (last), since rerankers are not supported")
    return Pipeline(_GGUF_POOLINGS[keys.get(key)])


def _from_folder(folder: Path) -> Pipeline:
    kinds, paths = _modules(folder / MODULES)
    if kinds not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
        raise ModelError(
            f"{folder / MODULES}: the modules {quoted(', '.join(kinds))} are not supported; "
            "they must be Transformer, Pooling and perhaps Normalize"
        )
    if not is_plain_name(paths[1]):
        raise ModelError(f"{folder / MODULES}: the pooling's folder {quoted(paths[1])} is not a plain name")
    path = folder / paths[1] / "config.json"
    pooling, text = Fields(read_json(path), str(path)), _settings(folder / "sentence_bert_config.json")
    if prompt := _default_prompt(_settings(folder / "config_sentence_transformers.json")):
        pooling.only("include_prompt", True)
    return Pipeline(
        pooling=_pooling(pooling),
        normalised="Normalize" in kinds,
        max_tokens=_max_tokens(text, folder),
        prompt=prompt,
        lower_case=text.flag("do_lower_case"),
    )


def _modules(path: Path) -> tuple[list[str], list[str]]:
    """Their classes, and their folders."""
    text = read_text(path, MAX_MODULES_BYTES, ModelError)
    try:
        listed = json.loads(text)
        return [each["type"].rpartition(".")[2] for each in listed], [str(each["path"]) for each in listed]
    except (ValueError, RecursionError, LookupError, TypeError, AttributeError):
        raise ModelError(f"{path}: this is not a JSON list of modules, each with a type and a path") from None


def _settings(path: Path) -> Fields:
    return Fields(read_json(path) if path.exists() else {}, str(path))


def _pooling(config: Fields) -> Pooling:
    """Older files have a flag for each mode."""
    prefix = "pooling_mode_"
    flagged = [key.removeprefix(prefix) for key, on in config.values.items() if key.startswith(prefix) and on]
    named = config.get("pooling_mode", flagged or "mean")
    mode = " and ".join(map(str, named)) if isinstance(named, list) else str(named)
    if mode not in _POOLINGS:
        raise config.error(f"the pooling {quoted(mode)} is not supported; mean, cls and lasttoken are")
    return _POOLINGS[mode]


def _max_tokens(text: Fields, folder: Path) -> int | None:
    """Newer files keep it with the tokenizer, where a huge number stands for no limit."""
    if text.get("max_seq_length") is not None:
        return text.integer("max_seq_length", 1, MAX_CONTEXT)
    longest = _settings(folder / "tokenizer_config.json").get("model_max_length")
    return longest if type(longest) is int and longest > 0 else None


def _default_prompt(config: Fields) -> str:
    if (name := config.get("default_prompt_name")) is None:
        return ""
    if not isinstance(prompt := config.section("prompts").get(str(name)), str):
        raise config.bad("default_prompt_name", "the name of one of the prompts")
    return prompt
