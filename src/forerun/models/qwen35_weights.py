"""Finds a Qwen3.5 model's tensors in either format, and brings them to GGUF's names and values.

Value heads keep their format's order, since reordering `ssm_out`'s columns would split quantized blocks.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from forerun.models.experts_files import regroup
from forerun.models.llama_weights import layer_tensors, round_weights
from forerun.models.qwen35 import Qwen35Config
from forerun.models.weights import Inventory, Listing
from forerun.weights.checkpoint import Checkpoint
from forerun.weights.stored import StoredTensor

Weights = dict[str, StoredTensor]

_HEAD = "lm_head.weight"


def language_model(checkpoint: Checkpoint) -> Checkpoint:
    """Without the vision tower, and named as a text-only checkpoint is."""
    names = {name: name.replace("model.language_model.", "model.", 1) for name in checkpoint.tensors}
    tensors = {
        short.replace("model.mtp.", "mtp.", 1): checkpoint.tensors[name]
        for name, short in names.items()
        if not name.startswith("model.visual.")
    }
    return replace(checkpoint, tensors=tensors)


def _attention(config: Qwen35Config) -> Listing:
    """Each head's query rows are followed by as many gate rows."""
    return [
        (ours, theirs, (2 * shape[0], shape[1]) if ours == "attn_q.weight" else shape)
        for ours, theirs, shape in layer_tensors(config)
    ]


def _delta(config: Qwen35Config, gguf: bool) -> Listing:
    delta, width = config.delta, config.width
    mixed, values, heads = sum(delta.widths), delta.widths[2], delta.value_heads
    own: Listing = [
        ("attn_qkv.weight", "in_proj_qkv.weight", (mixed, width)),
        ("attn_gate.weight", "in_proj_z.weight", (values, width)),
        ("ssm_alpha.weight", "in_proj_a.weight", (heads, width)),
        ("ssm_beta.weight", "in_proj_b.weight", (heads, width)),
        ("ssm_conv1d.weight", "conv1d.weight", (mixed, delta.taps) if gguf else (mixed, 1, delta.taps)),
        ("ssm_a", "A_log", (heads,)),
        ("ssm_dt.bias", "dt_bias", (heads,)),
        ("ssm_norm.weight", "norm.weight", (delta.value_dim,)),
        ("ssm_out.weight", "out_proj.weight", (width, values)),
    ]
    shared = [entry for entry in layer_tensors(config) if not entry[1].startswith("self_attn.")]
    return shared + [(ours, f"linear_attn.{theirs}", shape) for ours, theirs, shape in own]


class _Reader:
    def __init__(self, config: Qwen35Config, checkpoint: Checkpoint) -> None:
        self.inventory = Inventory(checkpoint)
        self._gguf, self._config = checkpoint.format == "gguf", config

    def read(self, listing: Listing, gguf_prefix: str, prefix: str, kept_as: str) -> Weights:
        weights = {}
        if mixture := self._config.mixture:
            regroup(self.inventory, mixture, self._config.width, gguf_prefix if self._gguf else prefix)
        for ours, theirs, shape in listing:
            stored = gguf_prefix + ours.replace("ffn_norm", "post_attention_norm")
            tensor = self.inventory.take(stored if self._gguf else prefix + theirs, *shape)
            for name, part in self._parts(ours, tensor if self._gguf else _as_gguf_holds_it(ours, tensor)):
                weights[kept_as + name] = replace(part, name=kept_as + name)
        return weights

    def _parts(self, name: str, tensor: StoredTensor) -> Iterator[tuple[str, StoredTensor]]:
        if name != "attn_q.weight":
            yield name, tensor
            return
        queries, gates = np.arange(tensor.rows).reshape(-1, 2, self._config.head_dim).swapaxes(0, 1)
        yield name, tensor.take_rows(queries.ravel())
        yield "attn_q_gate.weight", tensor.take_rows(gates.ravel())


def _as_gguf_holds_it(name: str, tensor: StoredTensor) -> StoredTensor:
    if name == "ssm_a":
        return StoredTensor.from_floats(name, -np.exp(tensor.floats()))
    if name == "ssm_conv1d.weight":
        return replace(tensor, shape=(tensor.rows, tensor.columns))
    if name.endswith("norm.weight") and name != "ssm_norm.weight":
        return StoredTensor.from_floats(name, 1 + tensor.floats())
    return tensor


def _mtp(reader: _Reader, config: Qwen35Config) -> Weights:
    """As block 0 of a network of its own. Empty if the checkpoint has none."""
    block, width = f"blk.{config.layers}.", config.width
    if f"{block}nextn.eh_proj.weight" not in reader.inventory and "mtp.fc.weight" not in reader.inventory:
        return {}
    own: Listing = [
        ("nextn.eh_proj.weight", "fc.weight", (width, 2 * width)),
        ("nextn.enorm.weight", "pre_fc_norm_embedding.weight", (width,)),
        ("nextn.hnorm.weight", "pre_fc_norm_hidden.weight", (width,)),
        ("nextn.shared_head_norm.weight", "norm.weight", (width,)),
    ]
    for name in ("nextn.embed_tokens.weight", "nextn.shared_head_head.weight"):
        if block + name in reader.inventory:
            own.append((name, "", (config.vocab_size, width)))
    layer = reader.read(_attention(config), block, "mtp.layers.0.", "blk.0.")
    return layer | reader.read(own, block, "mtp.", "blk.0.")


def gather_weights(config: Qwen35Config, checkpoint: Checkpoint) -> tuple[Weights, Weights]:
    """The model's weights and its MTP head's, rounded as the checkpoint asks."""
    reader, table = _Reader(config, checkpoint), (config.vocab_size, config.width)
    outer: Listing = [
        ("token_embd.weight", "model.embed_tokens.weight", table),
        ("output_norm.weight", "model.norm.weight", (config.width,)),
    ]
    weights = reader.read(outer + [("output.weight", _HEAD, table)] * (not config.tied), "", "", "")
    for index, recurrent in enumerate(config.recurrent):
        listing = _delta(config, checkpoint.format == "gguf") if recurrent else _attention(config)
        weights |= reader.read(listing, f"blk.{index}.", f"model.layers.{index}.", f"blk.{index}.")
    mtp = _mtp(reader, config)
    reader.inventory.finish(_HEAD)
    return round_weights(weights, config, checkpoint.quant), round_weights(mtp, config, checkpoint.quant)


def is_mtp_alone(checkpoint: Checkpoint) -> bool:
    names = checkpoint.tensors
    return "blk.0.attn_norm.weight" not in names and any(n.endswith(".nextn.eh_proj.weight") for n in names)


def read_mtp(checkpoint: Checkpoint, config: Qwen35Config) -> Weights:
    """The MTP head for a model of this shape, if the checkpoint holds one and no trunk."""
    return _mtp(_Reader(config, checkpoint), config) if is_mtp_alone(checkpoint) else {}
