"""What a model's files say about its tokenizer, whichever format they are in."""

from collections.abc import Mapping
from dataclasses import dataclass

import tokenizers

from forerun.text.tokenizer.spelling import Spelling


@dataclass(frozen=True, kw_only=True)
class Vocabulary:
    codec: tokenizers.Tokenizer
    """Its special added tokens are the control tokens."""
    kind: str
    """For people to read, such as `byte-level BPE (qwen2)`."""
    spelling: Spelling
    space_prefix: bool
    """The first token of a text starts with a space that the text lacks, so decoding takes one away."""
    add_bos: bool
    frame: tuple[list[int], list[int]]
    """The ids before and after a text to embed, such as [CLS] and [SEP]."""
    named: Mapping[str, str]
    """The text of `bos_token`, `eos_token` and the like, which templates use."""
    end_ids: frozenset[int]
    """The ids that the files name as ending a turn."""
    suppressed_ids: frozenset[int]
    """The ids that the files say must never be drawn."""
    templates: Mapping[str, str]
    """Chat templates by name: `default`, and perhaps `tool_use`."""
    sampling_defaults: Mapping[str, float]
