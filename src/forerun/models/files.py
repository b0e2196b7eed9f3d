"""What the files of any model give, beside its network."""

from functools import cached_property

from forerun.text import Tokenizer, has_tokenizer_files
from forerun.weights.checkpoint import Checkpoint


class ModelFiles:
    def __init__(self, checkpoint: Checkpoint, chat_template: str | None = None) -> None:
        """`chat_template` is the source of a template, which takes the place of the model's own."""
        self.checkpoint, self.name = checkpoint, checkpoint.name
        self._chat_template = chat_template

    @property
    def has_tokenizer(self) -> bool:
        if self.checkpoint.format == "gguf":
            return "tokenizer.ggml.tokens" in self.checkpoint.metadata
        return has_tokenizer_files(self.checkpoint.path)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        """Read on first use, so that a model without a usable one still runs on token ids."""
        if self.checkpoint.format == "gguf":
            return Tokenizer.from_gguf(self.checkpoint.metadata, self.name, chat_template=self._chat_template)
        return Tokenizer.from_folder(self.checkpoint.path, self.name, chat_template=self._chat_template)
