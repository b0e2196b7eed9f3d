"""A language model without its vocabulary head, as Qwen3-Embedding is."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from forerun.contracts.backend import Backend
from forerun.contracts.batch import Rows, Tensor
from forerun.contracts.errors import ModelError
from forerun.contracts.ops import Ops
from forerun.contracts.state import Cache, KeyValues
from forerun.models import Architecture, read_architecture
from forerun.models.embedding.encoder import EncoderArchitecture
from forerun.weights.checkpoint import Checkpoint

_HEADS = ("lm_head.weight", "output.weight")


def as_language_model(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that it would have with a tied head, which is how its family reads it."""
    kept = {key: value for key, value in metadata.items() if not key.endswith(".pooling_type")}
    bare = all(str(name).endswith("Model") for name in kept.get("architectures") or ())
    return kept | {"tie_word_embeddings": True} | ({"architectures": None} if bare else {})


class Decoder:
    def __init__(self, architecture: Architecture, backend: Backend, context: int) -> None:
        self.model = architecture.build(backend, context)

    def __call__(self, ops: Ops, rows: Rows[Tensor], caches: Sequence[Cache]) -> Tensor:
        return self.model.norm(ops, self.model.forward(ops, rows, caches).hidden)


def read_decoder(checkpoint: Checkpoint) -> EncoderArchitecture:
    prefix = "" if checkpoint.format == "gguf" else "model."
    tensors = {
        prefix + name.removeprefix(prefix): tensor
        for name, tensor in checkpoint.tensors.items()
        if name not in _HEADS
    }
    model = read_architecture(
        replace(checkpoint, metadata=as_language_model(checkpoint.metadata), tensors=tensors)
    )
    if not model.config.attention or not all(isinstance(layer, KeyValues) for layer in model.state):
        raise ModelError(f"{checkpoint.path}: {model.name} is not supported as an embedding model")
    return EncoderArchitecture(
        name=model.name,
        vocab_size=model.vocab_size,
        max_context=model.max_context,
        width=model.config.width,
        queries=max(layer.heads * layer.head_dim for layer in model.config.attention),
        causal=True,
        state=model.state,
        summary=model.config.summary(),
        weights=model.weights,
        build=partial(Decoder, model),
    )
