"""What a model's files say about its tokenizer, whichever format they are in."""

from collections.abc import Mapping
from dataclasses import dataclass

import tokenizers


@dataclass(frozen=True, kw_only=True)
class Vocabulary:
    codec: tokenizers.Tokenizer
    """Its special added tokens are the control tokens."""
    kind: str
    """For people to read, such as `byte-level BPE (qwen2)`."""
    byte_level: bool
    """Tokens spell bytes in GPT-2's alphabet. Otherwise they are SentencePiece's: `▁` and `<0xNN>`."""
    space_prefix: bool
    """Encoding puts a space in front of the text, so decoding takes one away."""
    add_bos: bool
    named: Mapping[str, str]
    """The text of `bos_token`, `eos_token` and the like, which templates use."""
    end_ids: frozenset[int]
    """The ids that the files name as ending a turn."""
    templates: Mapping[str, str]
    """Chat templates by name: `default`, and perhaps `tool_use`."""
