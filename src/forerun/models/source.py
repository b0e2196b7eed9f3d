"""A model whose files are open and checked, but whose weights are not yet read."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from forerun.contracts.errors import ModelError
from forerun.contracts.progress import Progress
from forerun.models import read_architecture, vet_config
from forerun.text import Tokenizer, has_tokenizer_files, read_template
from forerun.weights.checkpoint import Checkpoint
from forerun.weights.source import open_checkpoint


def is_block_drafter(keys: Mapping[str, Any]) -> bool:
    """From GGUF's keys or `config.json`. True too of DSpark's relatives that are refused later."""
    claimed = str(keys.get("general.architecture") or keys.get("architectures")).lower()
    return "dflash" in claimed or "dspark" in claimed or "dflash_config" in keys


def _refuse_drafter(keys: Mapping[str, Any], source: object) -> None:
    if is_block_drafter(keys):
        raise ModelError(f"{source}: this is a drafter; give it with --mtp, and its target with -m")


def vet_model(keys: Mapping[str, Any], source: str) -> None:
    _refuse_drafter(keys, source)
    vet_config(keys, source)


class Source:
    def __init__(
        self,
        model: str | Checkpoint,
        quant: str | None = None,
        progress: Progress | None = None,
        chat_template: str | None = None,
        *,
        drafter: bool = False,
        headers_only: bool = False,
    ) -> None:
        """`chat_template` is a file, which takes the place of the model's own template.

        `drafter` and `headers_only` are as for `open_checkpoint`.
        """
        self._chat_template = read_template(Path(chat_template)) if chat_template else None
        if isinstance(model, str):
            model = open_checkpoint(
                model,
                quant=quant,
                progress=progress,
                vet=vet_model,
                drafter=drafter,
                headers_only=headers_only,
            )
        _refuse_drafter(model.metadata, model.path)
        self.checkpoint = model
        self.architecture = read_architecture(self.checkpoint)
        self.name = self.checkpoint.name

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
