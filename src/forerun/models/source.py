"""A model whose files are open and checked, but whose weights are not yet read."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from forerun.contracts.errors import ModelError
from forerun.contracts.progress import Progress
from forerun.models import read_architecture, vet_config
from forerun.models.embedding.bert import is_bert
from forerun.models.embedding.source import embeds, vet_embedding
from forerun.models.files import ModelFiles
from forerun.text import read_template
from forerun.weights.checkpoint import Checkpoint
from forerun.weights.source import open_checkpoint


def drafter_kind(keys: Mapping[str, Any]) -> str | None:
    """What GGUF's keys or a `config.json` declare, if it is no model. The drafter may yet be refused."""
    named = ("general.architecture", "speculators_model_type", "architectures")
    claimed = str(next(filter(None, map(keys.get, named)), "")).lower()
    if "dflash" in claimed or "dspark" in claimed or "dflash_config" in keys:
        return "dspark"
    if "eagle3" in claimed or ("draft_vocab_size" in keys and "speculators_model_type" not in keys):
        return "eagle3"
    if "gemma4" in claimed and "assistant" in claimed:  # Muse Glimmer's "assistant" drafts blocks
        return "mtp"
    return (
        "other" if "speculators_model_type" in keys or "eagle" in claimed or "assistant" in claimed else None
    )


def _refuse_drafter(keys: Mapping[str, Any], source: object) -> None:
    if drafter_kind(keys):
        raise ModelError(f"{source}: this is a drafter; give it with --mtp, and its target with -m")


def embedding_only(name: str) -> ModelError:
    return ModelError(
        f"{name} is an embedding model, which writes no text; use it with llm.embed, or serve it and post to "
        "/v1/embeddings"
    )


def vet_model(keys: Mapping[str, Any], source: str, name: str = "") -> None:
    """Passes only a model that writes text."""
    _refuse_drafter(keys, source)
    if is_bert(keys):
        raise embedding_only(name or source)
    vet_config(keys, source)


def vet_any_model(keys: Mapping[str, Any], source: str) -> None:
    """Passes embedding models too."""
    _refuse_drafter(keys, source)
    vet_embedding(keys, source)


class Source(ModelFiles):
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
        template = read_template(Path(chat_template)) if chat_template else None
        if isinstance(model, str):
            model = open_checkpoint(
                model,
                quant=quant,
                progress=progress,
                vet=partial(vet_model, name=model),
                drafter=drafter,
                headers_only=headers_only,
            )
        _refuse_drafter(model.metadata, model.path)
        if embeds(model):
            raise embedding_only(model.name)
        super().__init__(model, template)
        self.architecture = read_architecture(model)
