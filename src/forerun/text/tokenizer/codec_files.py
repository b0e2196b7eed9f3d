"""Reads whichever file holds a folder's tokens: `tokenizer.json`, or one of the formats that it replaced."""

import base64
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken, pre_tokenizers, processors

from forerun.contracts.errors import ModelError
from forerun.text.tokenizer import builders
from forerun.text.tokenizer.pre_tokenizers import CL100K, GPT2, PRE_TOKENIZERS, QWEN2, PreTokenizer
from forerun.text.tokenizer.spelling import SPACE, byte_level_token
from forerun.util.reading import read_text

MAX_TOKENIZER_BYTES = 128 << 20
MAX_SPECIAL_TOKENS = 1 << 16

Config = Mapping[str, Any]
"""The contents of `tokenizer_config.json`."""

_EARLY_TEKKEN_SPECIALS = (
    "<unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS] [/TOOL_RESULTS] "
    "[TOOL_CALLS] [IMG] <pad> [IMG_BREAK] [IMG_END] [PREFIX] [MIDDLE] [SUFFIX] [SYSTEM_PROMPT] "
    "[/SYSTEM_PROMPT] [TOOL_CONTENT]"
)
"""The format's first versions do not list their control tokens."""

_RECIPES = {"Qwen2Tokenizer": QWEN2, "Qwen3_5Tokenizer": PRE_TOKENIZERS["qwen35"]}
"""By `tokenizer_class`, since `vocab.json` does not say how to cut words."""


def _read(path: Path) -> str:
    return read_text(path, MAX_TOKENIZER_BYTES, ModelError)


def _numbered(tokens: list[str]) -> dict[str, int]:
    return {token: i for i, token in enumerate(tokens)}


def _frame(codec: tokenizers.Tokenizer, first: str | None, last: str | None = None) -> None:
    """Have the codec put these around a text, as `tokenizer.json` would."""
    ids = {token: codec.token_to_id(token) for token in (first, last) if token}
    single = [token for token in (first, "$A", last) if token]
    codec.post_processor = processors.TemplateProcessing(single, special_tokens=list(ids.items()))


def _tokenizer_json(path: Path, config: Config) -> tokenizers.Tokenizer:
    codec = tokenizers.Tokenizer.from_str(_read(path))
    codec.no_truncation()
    codec.no_padding()
    return codec


def _ranked_bytes(specials: list[str], encoded: list[str], recipe: PreTokenizer) -> tokenizers.Tokenizer:
    """tiktoken's way to list a vocabulary: each token's bytes in base64, best rank first."""
    tokens = [byte_level_token(base64.b64decode(token, validate=True)) for token in encoded]
    ids = _numbered([*specials, *tokens])
    codec = builders.byte_level_bpe(ids, builders.derive_merges(tokens, _numbered(tokens)), recipe)
    codec.add_special_tokens(specials)
    return codec


def _tekken(path: Path, config: Config) -> tokenizers.Tokenizer:
    spec = json.loads(_read(path))
    listed = sorted(spec.get("special_tokens") or [], key=lambda entry: entry["rank"])
    specials = [entry["token_str"] for entry in listed] or _EARLY_TEKKEN_SPECIALS.split()
    count = spec["config"].get("default_num_special_tokens", len(specials))
    if count > MAX_SPECIAL_TOKENS:
        raise ValueError(f"it has more than {MAX_SPECIAL_TOKENS} control tokens")
    specials += [f"<SPECIAL_{i}>" for i in range(len(specials), count)]
    size = spec["config"].get("default_vocab_size")
    encoded = [entry["token_bytes"] for entry in spec["vocab"][: size and size - count]]
    codec = _ranked_bytes(specials, encoded, PreTokenizer((spec["config"]["pattern"],), whole_words=True))
    _frame(codec, "<s>")
    return codec


def _tokenizer_model(path: Path, config: Config) -> tokenizers.Tokenizer:
    """Both SentencePiece and tiktoken use this file's name."""
    from sentencepiece import SentencePieceProcessor

    if path.stat().st_size > MAX_TOKENIZER_BYTES:
        raise ValueError(f"it is larger than the limit of {MAX_TOKENIZER_BYTES >> 20} MiB")
    data = path.read_bytes()
    if not data.startswith(b"\n"):  # the tag of the first field in SentencePiece's format
        return _ranked_bytes([], data.decode().split()[::2], CL100K)

    model = SentencePieceProcessor(model_proto=data)
    tokens = model.id_to_piece(list(range(model.vocab_size())))
    ids, scores = _numbered(tokens), model.get_score(list(range(len(tokens))))
    if not all(score.is_integer() for score in scores):  # BPE's scores are ranks
        raise ValueError("it is a Unigram model, which is read only from tokenizer.json")
    specials = [token for token, i in ids.items() if model.is_control(i) or model.is_unknown(i)]
    ranked = sorted(ids.keys() - set(specials), key=lambda token: (-scores[ids[token]], ids[token]))
    space_prefix = config.get("add_prefix_space") is not False and model.normalize("a").startswith(SPACE)
    codec = builders.sentencepiece_bpe(
        ids, builders.derive_merges(ranked, ids), tokens[model.unk_id()], space_prefix
    )
    if space_prefix:  # transformers adds the space only where none is, and after a marker only if `legacy`
        codec.normalizer = None
        scheme = "always" if config.get("legacy") else "first"
        codec.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    codec.add_special_tokens([AddedToken(token, normalized=False) for token in specials])
    if config.get("add_bos_token", True) and model.bos_id() >= 0:
        _frame(codec, tokens[model.bos_id()])
    return codec


def _vocab_and_merges(path: Path, config: Config) -> tokenizers.Tokenizer:
    ids = json.loads(_read(path))
    lines = _read(path.with_name("merges.txt")).split("\n")
    merges = [line.partition(" ")[::2] for line in lines if line and not line.startswith("#version")]
    builders.check_merges(merges, ids)
    recipe = _RECIPES.get(str(config.get("tokenizer_class")).removesuffix("Fast"), GPT2)
    return builders.byte_level_bpe(ids, merges, recipe)


def _vocab_txt(path: Path, config: Config) -> tokenizers.Tokenizer:
    ids = _numbered(_read(path).removesuffix("\n").split("\n"))
    if missing := {"[UNK]", "[CLS]", "[SEP]"} - ids.keys():
        raise KeyError(min(missing))
    codec = builders.wordpiece(ids, "[UNK]", config.get("do_lower_case", True), config.get("strip_accents"))
    specials = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    codec.add_special_tokens([token for token in specials if token in ids])
    _frame(codec, "[CLS]", "[SEP]")
    return codec


_READERS: dict[str, Callable[[Path, Config], tokenizers.Tokenizer]] = {
    "tokenizer.json": _tokenizer_json,
    "tekken.json": _tekken,
    "tokenizer.model": _tokenizer_model,
    "vocab.json": _vocab_and_merges,
    "vocab.txt": _vocab_txt,
}
"""The first of these that a folder has is read."""


def has_tokenizer_files(folder: Path) -> bool:
    return any((folder / name).exists() for name in _READERS)


def read_codec(folder: Path, config: Config) -> tokenizers.Tokenizer:
    name = next((name for name in _READERS if (folder / name).exists()), None)
    if name is None:
        raise ModelError(
            f"{folder} has no tokenizer.json or other tokenizer file, so it can take token ids but not text"
        )
    try:
        return _READERS[name](folder / name, config)
    except ModelError:
        raise
    except Exception as problem:  # the library raises nothing more specific
        cause = f"it lacks {problem}" if isinstance(problem, KeyError) else problem
        raise ModelError(f"{folder / name} is not a valid tokenizer: {cause}") from None
