"""A model whose files are open and checked, but whose weights are not yet read."""

from functools import cached_property

from forerun.contracts.errors import ModelError
from forerun.contracts.progress import Progress
from forerun.drafters.dspark.layouts import is_block_drafter
from forerun.models import read_architecture, vet_config
from forerun.text import Tokenizer
from forerun.weights.checkpoint import Checkpoint
from forerun.weights.source import open_checkpoint


class Source:
    def __init__(
        self, model: str | Checkpoint, quant: str | None = None, progress: Progress | None = None
    ) -> None:
        if isinstance(model, str):
            model = open_checkpoint(model, quant=quant, progress=progress, vet=vet_config)
        if is_block_drafter(model.metadata):
            raise ModelError(f"{model.path}: this is a drafter; give it with --mtp, and its target with -m")
        self.checkpoint = model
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
