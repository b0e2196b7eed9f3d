"""Builds the `tokenizers` library's objects from plain lists of tokens."""

from collections.abc import Iterable, Mapping

import tokenizers
from tokenizers import Regex, decoders, normalizers, pre_tokenizers
from tokenizers.models import BPE, WordPiece

from forerun.text.tokenizer.pre_tokenizers import PreTokenizer
from forerun.text.tokenizer.spelling import SPACE

MAX_PIECE = 1024
"""Characters in a token whose merges are derived, which takes time quadratic in this."""

Merges = list[tuple[str, str]]


def padding_token(token_id: int) -> str:
    """The name of an id that has no token. Every id needs a name of its own."""
    return f"[PAD{token_id}]"


def check_merges(merges: Merges, ids: Mapping[str, int]) -> None:
    """The library may panic on a merge that leads outside the vocabulary."""
    known = frozenset(ids)
    for left, right in merges:
        if left not in known or right not in known or left + right not in known:
            raise ValueError(f"a merge joins {left[:40]!r} and {right[:40]!r}, outside the vocabulary")


def derive_merges(ranked: Iterable[str], ids: Mapping[str, int]) -> Merges:
    """SentencePiece and tiktoken join whichever pair makes the best-ranked token, and so list no merges."""
    if not ids:
        raise ValueError("there are no tokens")
    if max(map(len, ids)) > MAX_PIECE:
        raise ValueError(f"a token has more than {MAX_PIECE} characters")
    known = frozenset(ids)
    return [
        (left, right)
        for token in ranked
        for cut in range(1, len(token))
        if (right := token[cut:]) in known and (left := token[:cut]) in known
    ]


def byte_level_bpe(ids: dict[str, int], merges: Merges, recipe: PreTokenizer) -> tokenizers.Tokenizer:
    codec = tokenizers.Tokenizer(BPE(ids, merges, ignore_merges=recipe.whole_words))
    if recipe.nfc:
        codec.normalizer = normalizers.NFC()
    codec.pre_tokenizer = pre_tokenizers.Sequence(
        [
            *(pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in recipe.splits),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=recipe.gpt2_split),
        ]
    )
    codec.decoder = decoders.ByteLevel()
    return codec


def sentencepiece_bpe(
    ids: dict[str, int], merges: Merges, unknown: str | None, space_prefix: bool
) -> tokenizers.Tokenizer:
    options = {"unk_token": unknown, "fuse_unk": True} if unknown else {}
    codec = tokenizers.Tokenizer(BPE(ids, merges, byte_fallback=True, **options))
    prefix = [normalizers.Prepend(SPACE)] if space_prefix else []
    codec.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", SPACE)])
    codec.decoder = decoders.Metaspace(prepend_scheme="always" if space_prefix else "never")
    return codec


def wordpiece(
    ids: dict[str, int], unknown: str, lowercase: bool, strip_accents: bool | None
) -> tokenizers.Tokenizer:
    """If `strip_accents` is None, it follows `lowercase`."""
    codec = tokenizers.Tokenizer(WordPiece(ids, unk_token=unknown))
    codec.normalizer = normalizers.BertNormalizer(lowercase=lowercase, strip_accents=strip_accents)
    codec.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    codec.decoder = decoders.WordPiece()
    return codec
