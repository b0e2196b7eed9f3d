"""How byte-level vocabularies cut text into words before BPE, by GGUF's `tokenizer.ggml.pre`."""

from typing import NamedTuple


class PreTokenizer(NamedTuple):
    splits: tuple[str, ...]
    """Patterns, applied in turn. Each match becomes a word."""
    gpt2_split: bool = False
    """Follow the splits with GPT-2's own."""
    whole_words: bool = False
    """A word that is in the vocabulary is one token, whatever the merges would make of it."""
    add_bos: bool = False
    """What holds if the file does not say."""
    nfc: bool = False


_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"


def _either(*patterns: str) -> str:
    return "|".join(patterns)


def _words(digits: str) -> str:
    return _either(_CONTRACTION, _LEAD + r"\p{L}+", digits, _SYMBOLS + r"[\r\n]*", _SPACES)


def _cased_words(digits: str, ending: str = "") -> str:
    """These also cut where a small letter meets a capital."""
    return _either(
        f"{_LEAD}{_UPPER}*{_LOWER}+{ending}",
        f"{_LEAD}{_UPPER}+{_LOWER}*{ending}",
        digits,
        _SYMBOLS + r"[\r\n/]*",
        _SPACES,
    )


GPT2 = PreTokenizer((), gpt2_split=True)
QWEN2 = PreTokenizer((_words(_DIGIT),), nfc=True)
CL100K = PreTokenizer((_words(_THREE_DIGITS),), whole_words=True)
_LLAMA3 = CL100K._replace(add_bos=True)
_O200K = PreTokenizer((_cased_words(_THREE_DIGITS, f"{_CONTRACTION}?"),), whole_words=True)
_STARCODER = PreTokenizer((_DIGIT,), gpt2_split=True)
_QWEN35 = PreTokenizer(
    (_either(_CONTRACTION, _LEAD + r"[\p{L}\p{M}]+", _DIGIT, r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*", _SPACES),),
    nfc=True,
)
_DEEPSEEK3 = PreTokenizer(
    (
        _THREE_DIGITS,
        "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
        _either(
            r"[!-/:-@\[-`{-~][A-Za-z]+",
            r"[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+",
            r" ?[\p{P}\p{S}]+[\r\n]*",
            _SPACES,
        ),
    )
)
_DEEPSEEK_CODER = PreTokenizer(
    (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+", _DIGIT)
)

_NAMES = {
    GPT2: "gpt-2 phi-2",
    _STARCODER: "command-r refact smollm starcoder",
    QWEN2: "deepseek-r1-qwen qwen2",
    _QWEN35: "qwen35",
    CL100K: "glm4 glm5 smaug-bpe",
    CL100K._replace(whole_words=False): "chatglm-bpe dbrx",
    _LLAMA3: "falcon3 llama-bpe llama-v3 llama3 pixtral",
    _O200K: "gpt-4o llama4",
    PreTokenizer((_cased_words(_DIGIT),), whole_words=True, add_bos=True): "tekken",
    _DEEPSEEK3: "deepseek-v3 joyai-llm",
    _DEEPSEEK_CODER: "deepseek-coder",
}
PRE_TOKENIZERS = {name: recipe for recipe, names in _NAMES.items() for name in names.split()}
