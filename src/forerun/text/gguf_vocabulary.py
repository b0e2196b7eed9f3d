"""Builds a tokenizer from the `tokenizer.*` keys of a GGUF file."""

from collections.abc import Mapping, Sequence
from numbers import Integral, Real
from typing import Any, NamedTuple

import tokenizers
from tokenizers import AddedToken, Regex, normalizers, pre_tokenizers
from tokenizers.models import BPE

from forerun.contracts.errors import ModelError
from forerun.text.vocabulary import Vocabulary

NORMAL, UNKNOWN, CONTROL, USER_DEFINED = 1, 2, 3, 4  # values of `token_type`

MAX_PIECE = 1024
"""Characters in a SentencePiece token. Deriving merges takes time quadratic in this."""

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"


def _either(*patterns: str) -> str:
    return "|".join(patterns)


class Family(NamedTuple):
    """How one value of `tokenizer.ggml.pre` cuts text into words before BPE."""

    splits: tuple[str, ...]
    gpt2_split: bool = False
    """Follow the splits with GPT-2's own."""
    whole_words: bool = False
    """A word that is in the vocabulary is one token, whatever the merges would make of it."""
    add_bos: bool = False
    nfc: bool = False


_LLAMA3 = Family(
    (_either(_CONTRACTION, _LEAD + r"\p{L}+", r"\p{N}{1,3}", _SYMBOLS + r"[\r\n]*", _SPACES),),
    whole_words=True,
    add_bos=True,
)
_QWEN2 = Family(
    (_either(_CONTRACTION, _LEAD + r"\p{L}+", r"\p{N}", _SYMBOLS + r"[\r\n]*", _SPACES),), nfc=True
)
_QWEN35 = Family(
    (_either(_CONTRACTION, _LEAD + r"[\p{L}\p{M}]+", r"\p{N}", r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*", _SPACES),)
)
_SMOLLM = Family((r"\p{N}",), gpt2_split=True)
_TEKKEN = Family(
    (
        _either(
            f"{_LEAD}{_UPPER}*{_LOWER}+",
            f"{_LEAD}{_UPPER}+{_LOWER}*",
            r"\p{N}",
            _SYMBOLS + r"[\r\n/]*",
            _SPACES,
        ),
    ),
    whole_words=True,
    add_bos=True,
)
_DEEPSEEK = Family(
    (
        r"\p{N}{1,3}",
        "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
        _either(
            r"[!-/:-@\[-`{-~][A-Za-z]+",
            r"[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+",
            r" ?[\p{P}\p{S}]+[\r\n]*",
            _SPACES,
        ),
    )
)

FAMILIES = {
    "deepseek-r1-qwen": _QWEN2,
    "deepseek-v3": _DEEPSEEK,
    "gpt-2": Family((), gpt2_split=True),
    "joyai-llm": _DEEPSEEK,
    "llama-bpe": _LLAMA3,
    "llama-v3": _LLAMA3,
    "llama3": _LLAMA3,
    "qwen2": _QWEN2,
    "qwen35": _QWEN35,
    "smollm": _SMOLLM,
    "starcoder": _SMOLLM,
    "tekken": _TEKKEN,
}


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


def _byte_level(keys: _Keys, ids: dict[str, int], family: Family) -> tokenizers.Tokenizer:
    merges = [merge.partition(" ")[::2] for merge in keys.array("merges", str)]
    for left, right in merges:
        if left not in ids or right not in ids or left + right not in ids:
            raise keys.damaged("merges", f"joins {left[:40]!r} and {right[:40]!r}, outside the vocabulary")
    codec = tokenizers.Tokenizer(BPE(ids, merges, ignore_merges=family.whole_words))
    if family.nfc:
        codec.normalizer = normalizers.NFC()
    codec.pre_tokenizer = pre_tokenizers.Sequence(
        [
            *(pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in family.splits),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=family.gpt2_split),
        ]
    )
    return codec


def _sentencepiece(
    keys: _Keys, ids: dict[str, int], types: list[int], space_prefix: bool
) -> tokenizers.Tokenizer:
    """SentencePiece joins the pair that makes the best-scoring token, which is BPE with derived merges."""
    scores = keys.array("scores", Real, len(types))
    if max(map(len, ids)) > MAX_PIECE:
        raise keys.damaged("tokens", f"holds a token of more than {MAX_PIECE} characters")
    normal = sorted((token for token, i in ids.items() if types[i] == NORMAL), key=lambda t: -scores[ids[t]])
    merges = [
        (token[:cut], token[cut:])
        for token in normal
        for cut in range(1, len(token))
        if token[:cut] in ids and token[cut:] in ids
    ]
    unknown = next((token for token, i in ids.items() if types[i] == UNKNOWN), None)
    options = {"unk_token": unknown, "fuse_unk": True} if unknown else {}
    codec = tokenizers.Tokenizer(BPE(ids, merges, byte_fallback=True, **options))
    prefix = [normalizers.Prepend("▁")] if space_prefix else []
    codec.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", "▁")])
    return codec


def _family(keys: _Keys) -> Family:
    pre = keys.get("pre", "default")
    if not isinstance(pre, str) or pre not in FAMILIES:
        raise ModelError(
            f"{keys.name}: the pre-tokenizer {pre!r} is not supported (supported: {', '.join(FAMILIES)})"
        )
    return FAMILIES[pre]


def read_gguf_vocabulary(metadata: Mapping[str, Any], name: str) -> Vocabulary:
    keys = _Keys(metadata, name)
    model = str(keys.get("model", "none"))
    if model in ("none", "no_vocab"):
        raise ModelError(f"{name} has no tokenizer, so it can take token ids but not text")
    if model not in ("gpt2", "llama"):
        raise ModelError(f"{name}: the tokenizer model {model!r} is not supported (supported: gpt2, llama)")

    tokens = keys.array("tokens", str)
    if not tokens:
        raise keys.damaged("tokens", "is empty")
    has_types = keys.get("token_type") is not None
    types = keys.array("token_type", Integral, len(tokens)) if has_types else [NORMAL] * len(tokens)
    ids: dict[str, int] = {}
    for i, token in enumerate(tokens):
        ids[f"[PAD{i}]" if token in ids or not token else token] = i  # every id needs a name of its own

    byte_level = model == "gpt2"
    space_prefix = not byte_level and bool(keys.get("add_space_prefix", True))
    if byte_level:
        family = _family(keys)
        codec, kind = _byte_level(keys, ids, family), f"byte-level BPE ({keys.get('pre')})"
    else:
        codec, kind = _sentencepiece(keys, ids, types, space_prefix), "SentencePiece"
    codec.add_tokens(
        [
            AddedToken(token, normalized=False, special=types[i] != USER_DEFINED)
            for token, i in ids.items()
            if types[i] in (UNKNOWN, CONTROL, USER_DEFINED) and token != f"[PAD{i}]"
        ]
    )

    roles = {role: keys.token_id(role, len(tokens)) for role in ("bos", "eos", "eot", "eom")}
    roles |= {"unk": keys.token_id("unknown", len(tokens)), "pad": keys.token_id("padding", len(tokens))}
    known = {role: i for role, i in roles.items() if i is not None}
    templates = {
        "default": metadata.get("tokenizer.chat_template"),
        "tool_use": metadata.get("tokenizer.chat_template.tool_use"),
    }
    return Vocabulary(
        codec=codec,
        kind=kind,
        byte_level=byte_level,
        space_prefix=space_prefix,
        add_bos=bool(keys.get("add_bos_token", family.add_bos if byte_level else True)),
        named={f"{role}_token": tokens[i] for role, i in known.items()},
        end_ids=frozenset(known[role] for role in ("eos", "eot", "eom") if role in known),
        templates={key: source for key, source in templates.items() if source and isinstance(source, str)},
    )
