"""Reads the tokenizer files of a Hugging Face model folder."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tokenizers

from forerun.contracts.errors import ModelError
from forerun.text.vocabulary import Vocabulary
from forerun.util.reading import read_text

MAX_TOKENIZER_BYTES = 128 << 20
MAX_CONFIG_BYTES = 16 << 20

# DeepSeek's files do not flag their role markers as special. GGUF converters go by the look, and so do we.
_LOOKS_LIKE_CONTROL = re.compile(r"<[|\uff5c].+[|\uff5c]>")


def _read_object(path: Path) -> dict[str, Any]:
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


def _read_codec(path: Path) -> tokenizers.Tokenizer:
    if not path.exists():
        raise ModelError(f"{path.parent} has no tokenizer.json, so it can take token ids but not text")
    text = read_text(path, MAX_TOKENIZER_BYTES, ModelError)
    try:
        codec = tokenizers.Tokenizer.from_str(text)
    except Exception as problem:  # the library raises nothing more specific
        raise ModelError(f"{path} is not a valid tokenizer: {problem}") from None
    codec.no_truncation()
    codec.no_padding()
    for token in codec.get_added_tokens_decoder().values():
        if not token.special and _LOOKS_LIKE_CONTROL.fullmatch(token.content):
            token.special = True
            codec.add_special_tokens([token])
    return codec


def _decoder_steps(codec: tokenizers.Tokenizer) -> list[dict[str, Any]]:
    if codec.decoder is None:
        return []
    decoder = json.loads(codec.decoder.__getstate__())
    return list(decoder.get("decoders", [decoder]))


def _named_tokens(*configs: dict[str, Any]) -> dict[str, str]:
    named = {}
    for config in configs:
        for key, value in config.items():
            text = value.get("content") if isinstance(value, dict) else value
            if key.endswith("_token") and isinstance(text, str):
                named[key] = text
    return named


def _end_ids(*configs: dict[str, Any]) -> Iterator[int]:
    for config in configs:
        if isinstance(language_model := config.get("text_config"), dict):
            yield from _end_ids({"eos_token_id": language_model.get("eos_token_id")})
        value = config.get("eos_token_id")
        yield from (i for i in (value if isinstance(value, list) else [value]) if type(i) is int and i >= 0)


def _templates(folder: Path, config: dict[str, Any]) -> dict[str, str]:
    """Files of their own come before the entry in `tokenizer_config.json`."""
    entry = config.get("chat_template") or _read_object(folder / "chat_template.json").get("chat_template")
    entries = entry if isinstance(entry, list) else [{"name": "default", "template": entry}]
    templates = {
        str(each.get("name")): each["template"]
        for each in entries
        if isinstance(each, dict) and isinstance(each.get("template"), str)
    }
    files = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}
    for key, file in files.items():
        if (folder / file).exists():
            templates[key] = read_text(folder / file, MAX_CONFIG_BYTES, ModelError)
    return {key: source for key, source in templates.items() if source}


def read_folder_vocabulary(folder: Path) -> Vocabulary:
    codec = _read_codec(folder / "tokenizer.json")
    steps = {step["type"]: step for step in _decoder_steps(codec)}
    byte_level = "ByteLevel" in steps
    if not byte_level and not steps.keys() & {"ByteFallback", "Metaspace"}:
        raise ModelError(
            f"{folder / 'tokenizer.json'}: the decoder {' + '.join(steps) or 'none'!r} is not supported "
            "(supported: byte-level and SentencePiece)"
        )

    config = _read_object(folder / "tokenizer_config.json")
    named = _named_tokens(_read_object(folder / "special_tokens_map.json"), config)
    bos, eos = (codec.token_to_id(named.get(key, "")) for key in ("bos_token", "eos_token"))
    ends = _end_ids(_read_object(folder / "generation_config.json"), _read_object(folder / "config.json"))
    return Vocabulary(
        codec=codec,
        kind="byte-level BPE" if byte_level else "SentencePiece",
        byte_level=byte_level,
        space_prefix="Strip" in steps or steps.get("Metaspace", {}).get("prepend_scheme", "never") != "never",
        add_bos=bool(config.get("add_bos_token")) or codec.encode("").ids[:1] == [bos],
        named=named,
        end_ids=frozenset([*ends, *([] if eos is None else [eos])]),
        templates=_templates(folder, config),
    )
