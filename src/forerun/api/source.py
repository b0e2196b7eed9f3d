"""A model whose files are open and checked, but whose weights are not yet read."""

from functools import cached_property

from forerun.core.ops import Progress
from forerun.formats import open_checkpoint
from forerun.models import read_architecture
from forerun.text import Tokenizer


class Source:
    def __init__(self, model: str, quant: str | None = None, progress: Progress | None = None) -> None:
        self.checkpoint = open_checkpoint(model, quant=quant, progress=progress)
        self.architecture = read_architecture(self.checkpoint)
        self.name = self.checkpoint.name

    @property
    def has_tokenizer(self) -> bool:
        if self.checkpoint.format == "gguf":
            return "tokenizer.ggml.tokens" in self.checkpoint.metadata
        return (self.checkpoint.path / "tokenizer.json").exists()

    @cached_property
    def tokenizer(self) -> Tokenizer:
        """Read on first use, so that a model without a usable one still runs on token ids."""
        if self.checkpoint.format == "gguf":
            return Tokenizer.from_gguf(self.checkpoint.metadata, self.name)
        return Tokenizer.from_folder(self.checkpoint.path, self.name)
