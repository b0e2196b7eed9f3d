"""Taking a drafter's tensors from its file, and checking that it fits the model whose states it reads."""

from collections.abc import Mapping

from forerun.layers.weights import Listing
from forerun.models import Architecture
from forerun.models.common.config import MAX_LAYERS
from forerun.models.common.fields import Fields
from forerun.models.common.inventory import Inventory, rounded
from forerun.weights.checkpoint import Checkpoint
from forerun.weights.stored import StoredTensor

TABLE, HEAD = "token_embd.weight", "output.weight"

FOLDER_NAMES = {"output_norm.weight": "norm.weight", TABLE: "embed_tokens.weight", HEAD: "lm_head.weight"}
"""What safetensors drafters of every kind call these."""

MAX_PADDING = 1024
"""Ids by which two vocabularies may differ in length and still be one."""

# The taps' channels differ greatly in size, so `fc` keeps eight bits.
_FINER = {"fc.weight": "Q8_0", "conf_proj.weight": "F32"}


class DrafterTensors:
    """Takes a file's tensors by llama.cpp's names. `names` has the file's own, where they differ."""

    def __init__(self, checkpoint: Checkpoint, names: Mapping[str, str]) -> None:
        self._inventory, self._checkpoint, self._names = Inventory(checkpoint), checkpoint, names
        self.taken: dict[str, StoredTensor] = {}

    def peek(self, name: str) -> StoredTensor | None:
        return self._checkpoint.tensors.get(self._names.get(name, name))

    def take(self, name: str, *shape: int) -> StoredTensor:
        self.taken[name] = self._inventory.take(self._names.get(name, name), *shape)
        return self.taken[name]

    def take_all(self, listing: Listing) -> None:
        for name, _, shape in listing:
            self.take(name, *shape)

    def finish(self, *unused: str) -> dict[str, StoredTensor]:
        """All that was taken. Any other tensor is refused, unless drafting has no use for it."""
        self._inventory.finish("rotary_emb.inv_freq", "rope_freqs.weight", "t2d", *unused)
        return self.taken


def folder_names(listing: Listing) -> dict[str, str]:
    return {entry.name: entry.folder_name for entry in listing}


def round_drafter(weights: Mapping[str, StoredTensor], quant: str | None) -> dict[str, StoredTensor]:
    return {
        name: rounded(tensor, _FINER.get(name, quant.upper()))
        if quant and tensor.kind in ("F32", "F16", "BF16")
        else tensor
        for name, tensor in weights.items()
    }


def layers_left(fields: Fields, key: str) -> tuple[int, ...]:
    """Taps that are listed as the layer whose output they are."""
    ids = fields.get(key)
    if not isinstance(ids, list) or not 0 < len(ids) <= MAX_LAYERS or any(type(i) is not int for i in ids):
        raise fields.bad(key, "a list of the target's layers")
    return tuple(ids)


def layers_entered(fields: Fields, key: str) -> tuple[int, ...]:
    """Taps that are listed as the layer whose input they are, given as the layer before."""
    return tuple(layer - 1 for layer in layers_left(fields, key))


def misfit(
    target: Architecture, *, width: int, depth: int | None, taps: tuple[int, ...], vocab_size: int
) -> str | None:
    """Why a drafter that was made for a model of these sizes cannot draft for this one."""
    config = target.config
    if width != config.width:
        return f"it reads states of width {width}, and the model's have {config.width}"
    if depth not in (None, config.depth):
        return f"it was made for one with {depth} layers, not {config.depth}"
    if outside := [tap for tap in taps if not -1 <= tap < config.depth]:
        return f"it taps layer {outside[0]}, and the model has layers 0 to {config.depth - 1}"
    if abs(vocab_size - target.vocab_size) > MAX_PADDING:
        return f"its vocabulary has {vocab_size} ids, and the model's {target.vocab_size}"
    return None
