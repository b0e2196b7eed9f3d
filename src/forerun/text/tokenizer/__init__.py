"""A model's vocabulary, read from a GGUF file or a folder, and the tokenizer that is built on it."""

from forerun.text.tokenizer.codec_files import has_tokenizer_files
from forerun.text.tokenizer.escaping import Markup
from forerun.text.tokenizer.tokenizer import Tokenizer

__all__ = ["Markup", "Tokenizer", "has_tokenizer_files"]
