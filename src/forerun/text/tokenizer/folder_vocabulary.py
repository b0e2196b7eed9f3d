"""Reads the tokenizer of a Hugging Face model folder, with the settings that lie in the files around it."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken

from forerun.contracts.errors import ModelError
from forerun.text.template.files import folder_templates, read_object
from forerun.text.tokenizer import sampling_defaults
from forerun.text.tokenizer.builders import padding_token
from forerun.text.tokenizer.codec_files import MAX_SPECIAL_TOKENS, read_codec
from forerun.text.tokenizer.spelling import Spelling
from forerun.text.tokenizer.vocabulary import Vocabulary

_TOKEN_FLAGS = ("special", "lstrip", "rstrip", "single_word", "normalized")


def _content(token: Any) -> str | None:
    """A token is saved as its text, or as an object with flags."""
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) and text else None


def _named_tokens(*configs: dict[str, Any]) -> dict[str, str]:
    named = {}
    for config in configs:
        groups = (config, config.get("extra_special_tokens"), config.get("model_specific_special_tokens"))
        for key, value in (item for group in groups if isinstance(group, dict) for item in group.items()):
            if key.endswith("_token") and (text := _content(value)):
                named[key] = text
    return named


def _listed_specials(*configs: dict[str, Any]) -> Iterator[str]:
    for config in configs:
        for listed in (config.get("additional_special_tokens"), config.get("extra_special_tokens")):
            yield from filter(None, map(_content, listed if isinstance(listed, list) else []))


def _declared_tokens(folder: Path, config: dict[str, Any]) -> dict[int, AddedToken]:
    """Added tokens by id, from the files beside the one that has the vocabulary."""
    entries = config.get("added_tokens_decoder")
    if not isinstance(entries, dict) or not entries:
        entries = {i: {"content": text} for text, i in read_object(folder / "added_tokens.json").items()}
    declared = {}
    for key, entry in entries.items():
        if str(key).isdecimal() and len(str(key)) < 10 and isinstance(entry, dict) and _content(entry):
            flags = {flag: bool(entry.get(flag)) for flag in _TOKEN_FLAGS}
            declared[int(key)] = AddedToken(entry["content"], **flags)
    return declared


def _add_declared(codec: tokenizers.Tokenizer, declared: dict[int, AddedToken], folder: Path) -> None:
    """The library numbers new tokens in order, so a gap between their ids is filled with padding."""
    added = codec.get_added_tokens_decoder()
    present = {token.content for token in added.values()}
    size = max(codec.get_vocab_size(with_added_tokens=False), max(added, default=-1) + 1)
    if max(declared, default=0) > size + MAX_SPECIAL_TOKENS:
        raise ModelError(f"{folder}: an added token has the id {max(declared)}, but there are {size} tokens")
    missing = {i: token for i, token in declared.items() if token.content not in present}
    known = [token for token in missing.values() if codec.token_to_id(token.content) is not None]
    new = range(size, max(missing, default=0) + 1)
    codec.add_tokens([*known, *(missing.get(i, padding_token(i)) for i in new)])


def _step_types(part: Any) -> dict[str, dict[str, Any]]:
    """The steps of a decoder or pre-tokenizer, by type."""
    if part is None:
        return {}
    spec = json.loads(part.__getstate__())
    return {step["type"]: step for step in spec.get("decoders", spec.get("pretokenizers", [spec]))}


def _spelling(codec: tokenizers.Tokenizer, folder: Path) -> tuple[Spelling, bool]:
    """And whether decoding takes a leading space away."""
    steps = _step_types(codec.decoder) or _step_types(codec.pre_tokenizer)
    if "ByteLevel" in steps:
        return Spelling.BYTE_LEVEL, False
    if steps.keys() & {"WordPiece", "BertPreTokenizer"}:
        return Spelling.WORDPIECE, True
    if steps.keys() & {"ByteFallback", "Metaspace"}:
        scheme = steps.get("Metaspace", {}).get("prepend_scheme", "never")
        return Spelling.SENTENCEPIECE, "Strip" in steps or scheme != "never"
    raise ModelError(
        f"{folder / 'tokenizer.json'}: the decoder {' + '.join(steps) or 'none'!r} is not supported "
        "(supported: byte-level, SentencePiece and WordPiece)"
    )


def _frame(codec: tokenizers.Tokenizer) -> tuple[list[int], list[int]]:
    """What the codec puts before and after a text."""
    try:
        sample = codec.encode("a")
    except Exception:  # a vocabulary that cannot spell it; the library raises nothing more specific
        return [], []
    own = [at for at, added in enumerate(sample.special_tokens_mask) if not added]
    return (sample.ids[: own[0]], sample.ids[own[-1] + 1 :]) if own else (sample.ids, [])


def _token_ids(value: Any) -> list[int]:
    """From one id, a list, or null."""
    return [i for i in (value if isinstance(value, list) else [value]) if type(i) is int and i >= 0]


def _end_ids(*configs: dict[str, Any]) -> Iterator[int]:
    for config in configs:
        if isinstance(language_model := config.get("text_config"), dict):
            yield from _end_ids({"eos_token_id": language_model.get("eos_token_id")})
        yield from _token_ids(config.get("eos_token_id"))


def read_folder_vocabulary(folder: Path) -> Vocabulary:
    config, special_map, generation, model_config = (
        read_object(folder / f"{name}.json")
        for name in ("tokenizer_config", "special_tokens_map", "generation_config", "config")
    )
    codec = read_codec(folder, config)
    _add_declared(codec, _declared_tokens(folder, config), folder)
    spelling, space_prefix = _spelling(codec, folder)

    added = {token.content for token in codec.get_added_tokens_decoder().values()}
    usual = {key: text for key, text in (("bos_token", "<s>"), ("eos_token", "</s>")) if text in added}
    named = {key: text for key, text in usual.items() if key not in config} | _named_tokens(
        special_map, config
    )
    specials = {*_listed_specials(special_map, config), *named.values()} - added
    codec.add_special_tokens(sorted(text for text in specials if codec.token_to_id(text) is not None))

    bos, eos = (codec.token_to_id(named.get(key, "")) for key in ("bos_token", "eos_token"))
    before, after = _frame(codec)
    if config.get("add_bos_token") and bos is not None and not before:
        before = [bos]
    if config.get("add_eos_token") and eos is not None and not after:
        after = [eos]
    return Vocabulary(
        codec=codec,
        kind=str(spelling),
        spelling=spelling,
        space_prefix=space_prefix,
        add_bos=before[:1] == [bos],
        frame=(before, after),
        named=named,
        end_ids=frozenset([*_end_ids(generation, model_config), *([] if eos is None else [eos])]),
        suppressed_ids=frozenset(_token_ids(generation.get("suppress_tokens"))),
        templates=folder_templates(folder, config),
        sampling_defaults=sampling_defaults.from_generation_config(generation),
    )
