"""An embedding model whose files are open and checked, but whose weights are not yet read."""

from collections.abc import Mapping
from typing import Any

from forerun.models import vet_config
from forerun.models.common.fields import Fields
from forerun.models.embedding import bert
from forerun.models.embedding.decoder import as_language_model, read_decoder
from forerun.models.embedding.pipeline import has_pipeline, read_pipeline
from forerun.models.files import ModelFiles
from forerun.weights.checkpoint import Checkpoint


def embeds(checkpoint: Checkpoint) -> bool:
    return bert.is_bert(checkpoint.metadata) or has_pipeline(checkpoint)


def vet_embedding(metadata: Mapping[str, Any], source: str) -> None:
    """As `vet_config`. A decoder's `config.json` does not say that it embeds, so any decoder passes."""
    if not bert.is_bert(metadata):
        vet_config(as_language_model(metadata), source)
    elif "model_type" in metadata:
        bert.config_from_json(Fields(metadata, source))


class EmbeddingSource(ModelFiles):
    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self.pipeline = read_pipeline(checkpoint)
        self.architecture = (bert.read_bert if bert.is_bert(checkpoint.metadata) else read_decoder)(
            checkpoint
        )
