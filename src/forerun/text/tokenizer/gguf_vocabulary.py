"""Builds a tokenizer from the `tokenizer.*` keys of a GGUF file."""

from collections.abc import Mapping, Sequence
from numbers import Integral, Real
from typing import Any

import tokenizers
from tokenizers import AddedToken

from forerun.contracts.errors import ModelError
from forerun.text.tokenizer import builders, sampling_defaults
from forerun.text.tokenizer.builders import Merges, padding_token
from forerun.text.tokenizer.pre_tokenizers import GPT2, PRE_TOKENIZERS, PreTokenizer
from forerun.text.tokenizer.spelling import SPACE, Spelling
from forerun.text.tokenizer.vocabulary import Vocabulary

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED = 1, 2, 3, 4, 5  # values of `token_type`

_SPELLINGS = {
    "bert": Spelling.WORDPIECE,
    "gemma4": Spelling.SENTENCEPIECE,
    "gpt2": Spelling.BYTE_LEVEL,
    "llama": Spelling.SENTENCEPIECE,
}
"""By `tokenizer.ggml.model`."""

_UNSTATED_PRE = {
    ("<|begin_of_text|>", 128000): "llama-bpe",
    ("<|endoftext|>", 151643): "qwen2",
    ("[INST]", 3): "tekken",
    ("[gMASK]", 151331): "glm4",
    ("[gMASK]", 154822): "glm4",
}
"""Old files and some of Ollama's name no `tokenizer.ggml.pre`, and are known by a token and its id."""

_ROLES = {
    "bos": "bos",
    "eos": "eos",
    "eot": "eot",
    "eom": "eom",
    "unk": "unknown",
    "pad": "padding",
    "cls": "cls",
    "sep": "seperator",  # the format's own spelling
}
"""From the names that templates use to GGUF's."""


class _Keys:
    """The `tokenizer.ggml.*` keys, checked as they are read."""

    def __init__(self, metadata: Mapping[str, Any], name: str) -> None:
        self.metadata = metadata
        self.name = name

    def get(self, key: str, default: Any = None) -> Any:
        return self.metadata.get(f"tokenizer.ggml.{key}", default)

    def damaged(self, key: str, problem: str) -> ModelError:
        return ModelError(f"{self.name}: the tokenizer is damaged: tokenizer.ggml.{key} {problem}")

    def array(self, key: str, kind: type, length: int | None = None) -> list[Any]:
        value = self.get(key)
        if value is None:
            raise self.damaged(key, "is missing")
        values = value.tolist() if hasattr(value, "tolist") else value
        if isinstance(values, str) or not isinstance(values, Sequence):
            raise self.damaged(key, "is not an array")
        if not all(issubclass(found, kind) for found in set(map(type, values))):
            raise self.damaged(key, "holds values of the wrong type")
        if length is not None and len(values) != length:
            raise self.damaged(key, f"has {len(values)} entries for {length} tokens")
        return list(values)

    def token_id(self, role: str, count: int) -> int | None:
        value: Any = self.get(f"{role}_token_id")
        if value is None or (isinstance(value, Integral) and int(value) in (-1, 2**32 - 1)):  # "none"
            return None
        if not isinstance(value, Integral) or not 0 <= int(value) < count:
            raise self.damaged(f"{role}_token_id", f"is {value!r}, but there are {count} tokens")
        return int(value)

    def token_ids(self, key: str, count: int) -> list[int]:
        """An optional list. Entries that name no token stand for "none"."""
        listed = [] if self.get(key) is None else self.array(key, Integral)
        return [int(i) for i in listed if 0 <= i < count]


def _as_wordpiece(token: str, kind: int) -> str:
    """GGUF marks the start of a word, where WordPiece marks the rest of one."""
    if kind in (UNKNOWN, CONTROL) or (token.startswith("[") and token.endswith("]")):
        return token
    return token[1:] if token.startswith(SPACE) else f"##{token}"


def _numbered(tokens: list[str], types: list[int]) -> dict[str, int]:
    ids: dict[str, int] = {}
    for i, token in enumerate(tokens):
        is_padding = not token or token in ids or (types[i] == UNUSED and token.startswith("[PAD"))
        ids[padding_token(i) if is_padding else token] = i
    return ids


def _listed_merges(keys: _Keys, ids: dict[str, int]) -> Merges:
    merges = [merge.partition(" ")[::2] for merge in keys.array("merges", str)]
    try:
        builders.check_merges(merges, ids)
    except ValueError as problem:
        raise keys.damaged("merges", f"is wrong: {problem}") from None
    return merges


def _merges_by_score(keys: _Keys, ids: dict[str, int], types: list[int]) -> Merges:
    scores = keys.array("scores", Real, len(types))
    merged = [token for token, i in ids.items() if types[i] in (NORMAL, USER_DEFINED)]
    try:
        return builders.derive_merges(sorted(merged, key=lambda token: -scores[ids[token]]), ids)
    except ValueError as problem:
        raise keys.damaged("tokens", f"is wrong: {problem}") from None


def _pre_tokenizer(keys: _Keys, ids: dict[str, int]) -> PreTokenizer:
    pre = keys.get("pre", "default")
    if pre == "default":
        pre = next((name for (token, i), name in _UNSTATED_PRE.items() if ids.get(token) == i), pre)
    if not isinstance(pre, str) or pre not in PRE_TOKENIZERS:
        supported = ", ".join(sorted(PRE_TOKENIZERS))
        raise ModelError(f"{keys.name}: the pre-tokenizer {pre!r} is not supported (supported: {supported})")
    # The converter tells recipes apart on one sample text, and takes this vocabulary's for one that first
    # cuts out digits. The two differ where several spaces come before a number.
    return GPT2 if pre == "refact" and "<|start_of_role|>" in ids else PRE_TOKENIZERS[pre]


def _wordpiece(keys: _Keys, ids: dict[str, int], unknown: str) -> tokenizers.Tokenizer:
    lowercase = bool(keys.get("normalizer.lowercase", True))
    return builders.wordpiece(ids, unknown, lowercase, bool(keys.get("normalizer.strip_accents", lowercase)))


def _add_whole_tokens(codec: tokenizers.Tokenizer, ids: dict[str, int], types: list[int]) -> None:
    # GGUF cannot say that a marker swallows the white space after it, as those of this vocabulary do.
    swallowing = "<|placeholder1|>" in ids
    codec.add_tokens(
        [
            AddedToken(
                token,
                normalized=False,
                special=types[i] != USER_DEFINED,
                rstrip=swallowing and token not in ("<unk>", "<s>", "<|endoftext|>"),
            )
            for token, i in ids.items()
            if types[i] in (UNKNOWN, CONTROL, USER_DEFINED) and token != padding_token(i)
        ]
    )


def _templates(metadata: Mapping[str, Any]) -> dict[str, str]:
    templates = {
        "default": metadata.get("tokenizer.chat_template"),
        "tool_use": metadata.get("tokenizer.chat_template.tool_use"),
    }
    return {key: source for key, source in templates.items() if source and isinstance(source, str)}


def read_gguf_vocabulary(metadata: Mapping[str, Any], name: str) -> Vocabulary:
    keys = _Keys(metadata, name)
    model = str(keys.get("model", "none"))
    if model in ("none", "no_vocab"):
        raise ModelError(f"{name} has no tokenizer, so it can take token ids but not text")
    if model not in _SPELLINGS:
        supported = ", ".join(_SPELLINGS)
        raise ModelError(f"{name}: the tokenizer model {model!r} is not supported (supported: {supported})")
    spelling = _SPELLINGS[model]

    tokens = keys.array("tokens", str)
    if not tokens:
        raise keys.damaged("tokens", "is empty")
    has_types = keys.get("token_type") is not None
    types = keys.array("token_type", Integral, len(tokens)) if has_types else [NORMAL] * len(tokens)
    if spelling is Spelling.WORDPIECE:
        tokens = list(map(_as_wordpiece, tokens, types))
    ids = _numbered(tokens, types)
    stated = {role: keys.token_id(key, len(tokens)) for role, key in _ROLES.items()}
    roles = {role: i for role, i in stated.items() if i is not None}

    kind = str(spelling)
    if spelling is Spelling.BYTE_LEVEL:
        recipe = _pre_tokenizer(keys, ids)
        codec = builders.byte_level_bpe(ids, _listed_merges(keys, ids), recipe)
        kind, space_prefix = f"{kind} ({keys.get('pre', 'default')})", False
        add_bos = bool(keys.get("add_bos_token", recipe.add_bos))
    elif spelling is Spelling.SENTENCEPIECE:
        # Ollama's files name the model with listed merges in `pre`.
        by_score = "gemma4" not in (model, str(keys.get("pre")))
        merges = _merges_by_score(keys, ids, types) if by_score else _listed_merges(keys, ids)
        unknown = next((token for token, i in ids.items() if types[i] == UNKNOWN), None)
        space_prefix = bool(keys.get("add_space_prefix", by_score))
        codec = builders.sentencepiece_bpe(ids, merges, unknown, space_prefix)
        # Early files with listed merges wrongly say that they need no BOS.
        add_bos = bool(keys.get("add_bos_token", True)) or not by_score
    else:
        codec = _wordpiece(keys, ids, tokens[roles["unk"]] if "unk" in roles else "[UNK]")
        space_prefix, add_bos = True, False
    _add_whole_tokens(codec, ids, types)

    if spelling is Spelling.WORDPIECE:
        first = roles.get("cls", roles.get("bos", ids.get("[CLS]")))
        last = roles.get("sep", ids.get("[SEP]"))
    else:
        first = roles.get("bos") if add_bos else None
        last = roles.get("eos") if keys.get("add_eos_token") else None
    ends = [roles[role] for role in ("eos", "eot", "eom") if role in roles]
    return Vocabulary(
        codec=codec,
        kind=kind,
        spelling=spelling,
        space_prefix=space_prefix,
        add_bos=add_bos,
        frame=([] if first is None else [first], [] if last is None else [last]),
        named={f"{role}_token": tokens[i] for role, i in roles.items()},
        end_ids=frozenset([*ends, *keys.token_ids("eos_token_ids", len(tokens))]),  # the list is Ollama's
        suppressed_ids=frozenset(keys.token_ids("suppress_tokens", len(tokens))),
        templates=_templates(metadata),
        sampling_defaults=sampling_defaults.from_gguf(metadata),
    )
