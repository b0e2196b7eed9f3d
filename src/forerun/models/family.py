"""The record by which a family of models describes itself."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from forerun.contracts.backend import Backend
from forerun.layers.drafter_trunk import AssistantSpec, DrafterTrunkSpec
from forerun.layers.transformer import ModelConfig, Transformer, transformer_tensors
from forerun.layers.weights import Listing, Weights
from forerun.models.common.fields import Fields
from forerun.models.common.inventory import Inventory
from forerun.weights.checkpoint import Checkpoint
from forerun.weights.stored import StoredTensor


def as_stored(name: str, tensor: StoredTensor) -> StoredTensor:
    return tensor


@dataclass(frozen=True, kw_only=True)
class Family:
    name: str
    model_types: tuple[str, ...]
    """What `model_type` says in its `config.json`."""
    architectures: tuple[str, ...]
    """What `general.architecture` says in its GGUFs. Their keys start with that."""
    example: str
    """A model on the hub, which is suggested to someone whose model is a relative that cannot run."""
    sparse: bool = False
    """Whether that model is a mixture of experts."""

    from_json: Callable[[Fields], ModelConfig]
    from_gguf: Callable[[Fields, Weights], ModelConfig]
    tensors: Callable[[Any], Listing] = transformer_tensors
    build: Callable[[Backend, Any, Weights, int], Transformer] = Transformer
    """Declares the model on a backend, given its config, its weights and a context."""

    renames: Mapping[str, str] = field(default_factory=dict)
    """Patterns in its files' tensor names, and what the listing has in their place."""
    unread: Callable[[Any], tuple[str, ...]] = lambda config: ()
    """Given the config, how the names begin of tensors that its files hold and that nothing needs."""
    rearrange: Callable[[Inventory, Any], None] = lambda inventory, config: None
    """Given the config, offers tensors as the listing has them, where only its files group them otherwise."""
    interleaved_rope: bool = False
    """llama.cpp's converter reorders its q and k rows, so that RoPE's pairs are neighbours."""
    from_folder: Callable[[str, StoredTensor], StoredTensor] = as_stored
    """Given its GGUF name, a safetensors tensor with the values that a GGUF would hold."""
    check: Callable[[Any, Weights], str | None] = lambda config, weights: None
    """Given the config and the weights, what is wrong with their values."""
    mtp: bool = False
    """Its files may hold a multi-token prediction head."""
    drafter_trunk: Callable[[Any, int, int], DrafterTrunkSpec] | None = None
    """For block drafters made of its own layers: given its config, their count and the block's length."""
    assistant: Callable[[Checkpoint, Any], AssistantSpec] | None = None
    """For a drafter that reads its K/V: given that drafter's file, and its own config."""
