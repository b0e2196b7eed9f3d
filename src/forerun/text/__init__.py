"""Between text and token ids: tokenizers, chat templates, and streaming a reply back into text."""

from forerun.text.stream import Detokenizer, StopStrings
from forerun.text.template import ChatTemplate, Message, read_template
from forerun.text.tokenizer import Markup, Tokenizer, has_tokenizer_files

__all__ = [
    "ChatTemplate",
    "Detokenizer",
    "Markup",
    "Message",
    "StopStrings",
    "Tokenizer",
    "has_tokenizer_files",
    "read_template",
]
