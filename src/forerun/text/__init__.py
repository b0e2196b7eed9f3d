"""Between text and token ids: tokenizers, chat templates, and streaming a reply back into text."""

from forerun.text.stream import Detokenizer, StopStrings
from forerun.text.template import ChatTemplate, Message
from forerun.text.tokenizer import Tokenizer

__all__ = ["ChatTemplate", "Detokenizer", "Message", "StopStrings", "Tokenizer"]
