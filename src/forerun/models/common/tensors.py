"""Finds a model's tensors in either format, and brings them to GGUF's names and transformers' row order."""

import logging
import re
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from forerun.layers.attention import QKV, AttentionSpec
from forerun.layers.block import LayerSpec
from forerun.layers.experts import MixtureSpec
from forerun.layers.feed_forward import PARTS, part_shape
from forerun.layers.mtp import OWN_TABLES, mtp_layer, mtp_tensors
from forerun.layers.transformer import ModelConfig
from forerun.layers.weights import Entry, Listing, prefixed
from forerun.models.common.inventory import Inventory, round_weights, scale_name, split_pairs
from forerun.models.common.rope import LONG_ROPE_TENSORS
from forerun.models.family import Family
from forerun.weights.checkpoint import Checkpoint
from forerun.weights.stored import StoredTensor

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
_BUFFERS = ("inv_freq", "cos_cached", "sin_cached", "masked_bias", "position_ids")
_HARMLESS = ("rope_freqs.weight", ".input_scale", _HEAD, *_BUFFERS)
"""An input's scale serves only engines that round activations to FP4."""

_UNSCALED = re.compile("embd|embed|conv1d|_ape|tid2eid|bias$")
_TRAINERS_HEADS = ("v_head.", "value_head.", "score.")

_LANGUAGE_MODEL = {
    r"^((_orig_mod|module)\.)+": "",
    r"^(model\.)?(language_model\.(model\.)?)+": "model.",
    r"^(?=(embed_tokens\w*|layers|norm)\.)": "model.",
    r"^model\.(?=(mtp|lm_head)\.)": "",
}
"""The wrappers' names that multimodal models and training tools put before a name, or leave out."""

_OTHER_SENSES = re.compile(
    r"(model\.)?(visual|(vision|audio)\w*|aligner|multi_modal_projector|embed_(vision|audio))\.|(v|a|mm)\.|image_"
)

_log = logging.getLogger(__name__)


def language_model(checkpoint: Checkpoint, family: Family) -> Checkpoint:
    """Without what reads pictures or sound, and with the names that the family's listing has."""
    tensors = {}
    for name, tensor in checkpoint.tensors.items():
        if not _OTHER_SENSES.match(name := _renamed(name, _LANGUAGE_MODEL)):
            name = _renamed(name, family.renames)
            tensors[name if name not in tensors else tensor.name + " (again)"] = tensor
    if len(tensors) < len(checkpoint.tensors):
        _log.info("%s is multimodal; only its text model is loaded", checkpoint.name)
    return replace(checkpoint, tensors=tensors)


def _renamed(name: str, renames: Mapping[str, str]) -> str:
    for pattern, replacement in renames.items():
        name = re.sub(pattern, replacement, name)
    return name


def really_tied(checkpoint: Checkpoint) -> bool:
    """Tied folders often store the head again. Some fine-tunes train that copy, and leave the flag set."""
    table, head = checkpoint.tensors.get(_EMBEDDING), checkpoint.tensors.get(_HEAD)
    if table is None or head is None:
        return True
    if (table.kind, table.shape) != (head.kind, head.shape):
        return False
    samples = np.linspace(0, table.rows - 1, 16, dtype=int).tolist()
    return all(np.array_equal(table.read(row, row + 1), head.read(row, row + 1)) for row in samples)


def is_mtp_alone(checkpoint: Checkpoint) -> bool:
    names = checkpoint.tensors
    return "blk.0.attn_norm.weight" not in names and any(n.endswith(".nextn.eh_proj.weight") for n in names)


class TensorReader:
    """Takes tensors from a `language_model`, and rounds them as the checkpoint asks."""

    def __init__(self, checkpoint: Checkpoint, family: Family, config: ModelConfig) -> None:
        self._inventory, self._family, self._config = Inventory(checkpoint), family, config
        self._gguf, self._quant = checkpoint.format == "gguf", checkpoint.quant

    def model(self) -> dict[str, StoredTensor]:
        config, inventory = self._config, self._inventory
        if (
            config.tied and _HEAD in inventory and _EMBEDDING not in inventory
        ):  # safetensors keeps either name
            inventory.offer(_EMBEDDING, inventory.pop(_HEAD))
        self._family.rearrange(inventory, config)
        for index, layer in enumerate(config.layers):
            self._unfuse(layer, f"blk.{index}.", f"model.layers.{index}.")
        weights = self._take(self._family.tensors(config))
        for index, layer in enumerate(config.layers if self._gguf and self._family.interleaved_rope else ()):
            assert isinstance(layer.mixer, AttentionSpec)
            for name in (f"blk.{index}.attn_{part}.{kind}" for part in "qk" for kind in ("weight", "bias")):
                if name in weights:
                    weights[name] = split_pairs(weights[name], layer.mixer.head_dim)
        return round_weights(weights, config.tied, self._quant)

    def mtp(self) -> dict[str, StoredTensor]:
        """As block 0 of a network of its own. Empty if the checkpoint has no such head."""
        config, block = self._config, f"blk.{self._config.depth}."
        own = prefixed(mtp_tensors(config.width), block, "mtp.")
        if not self._family.mtp or self._stored_name(own[0]) not in self._inventory:
            return {}
        tables = [f"{block}{name}.weight" for name in OWN_TABLES]
        own += [
            Entry(name, "", (config.vocab_size, config.width)) for name in tables if name in self._inventory
        ]
        self._unfuse(layer := mtp_layer(config), block, "mtp.layers.0.")
        weights = self._take(prefixed(layer.tensors(config.width), block, "mtp.layers.0.") + own)
        as_first = {name.replace(block, "blk.0.", 1): tensor for name, tensor in weights.items()}
        return round_weights(as_first, config.tied, self._quant)

    def finish(self) -> None:
        """Refuse any tensor that was not taken."""
        long_rope = LONG_ROPE_TENSORS if any(rope.long_frequencies for rope in self._config.ropes) else ()
        unread = *_TRAINERS_HEADS, *long_rope, *self._family.unread(self._config)
        self._inventory.finish(*_HARMLESS, unread=unread)

    def _stored_name(self, entry: Entry) -> str:
        return entry.name if self._gguf else entry.folder_name

    def _take(self, listing: Listing) -> dict[str, StoredTensor]:
        weights = {}
        for entry in listing:
            stored, (first, *rest) = self._stored_name(entry), entry.shape
            self._inventory.reshape(stored, tuple(rest) if first == 1 else (first, 1, *rest), entry.shape)
            tensor = self._inventory.take(stored, *entry.shape)
            tensor = tensor if self._gguf else self._family.from_folder(entry.name, tensor)
            weights[entry.name] = replace(tensor, name=entry.name)
        return weights | self._scales(listing) if self._gguf else weights

    def _scales(self, listing: Listing) -> dict[str, StoredTensor]:
        """NVFP4's factors: one for a matrix, or one for each expert. No table that is looked up has any."""
        return {
            scale_name(name): self._inventory.take(scale_name(name), *(shape[:-2] or (1,)))
            for name, _, shape in listing
            if len(shape) > 1 and scale_name(name) in self._inventory and not _UNSCALED.search(name)
        }

    def _unfuse(self, layer: LayerSpec, prefix: str, folder_prefix: str) -> None:
        """Offer a layer's tensors as its listing has them, in whichever way the file groups them."""
        if isinstance(layer.mixer, AttentionSpec):
            names: tuple[str, ...] = (*QKV, "attn_qkv", "attn_q_gate")
            if not self._gguf:
                names = tuple(f"self_attn.{part}_proj" for part in ("q", "k", "v", "qkv", "gate"))
            self._unfuse_attention(
                layer.mixer, *((prefix if self._gguf else folder_prefix) + n for n in names)
            )
        if isinstance(layer.feed_forward, MixtureSpec):
            pattern = (
                f"{prefix}ffn_{{}}_exps.weight" if self._gguf else f"{folder_prefix}mlp.experts.{{}}_proj"
            )
            self._regroup_experts(layer.feed_forward, pattern, folder_prefix)

    def _unfuse_attention(self, spec: AttentionSpec, *names: str) -> None:
        """q, k and v may be one tensor. A gate's rows follow each head's query rows, unless it is apart."""
        *parts, fused, gate = names
        inventory, width = self._inventory, self._config.width
        within = spec.gated and f"{gate}.weight" not in inventory
        rows = [n * spec.head_dim for n in (spec.heads * (1 + within), spec.kv_heads, spec.kv_heads)]
        for suffix, columns in ((".weight", [width]), (".bias", [])):
            inventory.split(
                fused + suffix, {p + suffix: n for p, n in zip(parts, rows, strict=True)}, *columns
            )
        if within:
            queries, gates = np.arange(rows[0]).reshape(-1, 2, spec.head_dim).swapaxes(0, 1).reshape(2, -1)
            inventory.divide(
                f"{parts[0]}.weight", {f"{parts[0]}.weight": queries, f"{gate}.weight": gates}, rows[0], width
            )

    def _regroup_experts(self, spec: MixtureSpec, pattern: str, folder_prefix: str) -> None:
        """Files also store experts one by one, or fuse gate and up. `pattern` names a part's stack."""
        inventory, width = self._inventory, self._config.width
        for part in PARTS:
            each = [f"{folder_prefix}mlp.experts.{n}.{part}_proj.weight" for n in range(spec.experts)]
            if each[0] in inventory:
                inventory.stack(pattern.format(part), each, *part_shape(part, spec.width, width))
        for name in map(pattern.format, ("gate_up", *PARTS)):
            if f"{name}.weight" in inventory and name not in inventory:
                inventory.offer(name, inventory.pop(f"{name}.weight"))
        if pattern.format("gate") not in inventory:
            halves = np.arange(2 * spec.experts * spec.width).reshape(-1, 2, spec.width).swapaxes(0, 1)
            parts = dict(zip(map(pattern.format, ("gate", "up")), halves, strict=True))
            inventory.divide(pattern.format("gate_up"), parts, spec.experts, 2 * spec.width, width)
