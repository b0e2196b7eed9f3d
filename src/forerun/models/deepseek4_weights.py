"""Finds a DeepSeek-V4 model's tensors, by GGUF's names, DeepSeek's, or transformers'. None is permuted."""

from dataclasses import replace

import numpy as np

from forerun.contracts.errors import ModelError
from forerun.models.deepseek4 import FINE, DeepSeek4Config
from forerun.models.experts_files import expert_shape, regroup
from forerun.models.llama_weights import round_weights
from forerun.models.weights import Inventory, Listing
from forerun.weights.checkpoint import Checkpoint
from forerun.weights.stored import StoredTensor

_EXPERT_PARTS = {"gate": "w1", "up": "w3", "down": "w2"}

# What transformers saves, and what DeepSeek calls it.
_RENAMED = {
    "embed_tokens.": "embed.",
    "lm_head.": "head.",
    "hc_head.hc_": "hc_head_",
    ".attn.norm.": ".attn.kv_norm.",
}


def stream_tensors(config: DeepSeek4Config, ours: str, theirs: str, final: bool = False) -> Listing:
    """A `final` hyper-connection only reads the streams."""
    n = config.streams
    gates, scales = (n, 1) if final else ((2 + n) * n, 3)
    shapes = {"fn": (gates, n * config.width), "base": (gates,), "scale": (scales,)}
    return [(f"{ours}_{part}.weight", f"{theirs}_{part}", shape) for part, shape in shapes.items()]


def _compressor(config: DeepSeek4Config, ours: str, theirs: str, ratio: int, width: int) -> Listing:
    inputs = 2 * width if ratio == FINE else width
    return [
        (f"{ours}_kv.weight", f"{theirs}.wkv.weight", (inputs, config.width)),
        (f"{ours}_gate.weight", f"{theirs}.wgate.weight", (inputs, config.width)),
        (f"{ours}_ape.weight", f"{theirs}.ape", (ratio, inputs)),
        (f"{ours}_norm.weight", f"{theirs}.norm.weight", (width,)),
    ]


def layer_tensors(config: DeepSeek4Config, index: int) -> Listing:
    assert config.mixture
    width, latent, rank, mixture = config.width, config.head_dim, config.q_rank, config.mixture
    queries, merged = config.heads * latent, config.output_groups * config.output_rank
    listing: Listing = [
        *stream_tensors(config, "hc_attn", "hc_attn"),
        *stream_tensors(config, "hc_ffn", "hc_ffn"),
        ("attn_norm.weight", "attn_norm.weight", (width,)),
        ("attn_q_a.weight", "attn.wq_a.weight", (rank, width)),
        ("attn_q_a_norm.weight", "attn.q_norm.weight", (rank,)),
        ("attn_q_b.weight", "attn.wq_b.weight", (queries, rank)),
        ("attn_kv.weight", "attn.wkv.weight", (latent, width)),
        ("attn_kv_a_norm.weight", "attn.kv_norm.weight", (latent,)),
        ("attn_sinks.weight", "attn.attn_sink", (config.heads,)),
        ("attn_output_a.weight", "attn.wo_a.weight", (merged, queries // config.output_groups)),
        ("attn_output_b.weight", "attn.wo_b.weight", (width, merged)),
        ("ffn_norm.weight", "ffn_norm.weight", (width,)),
        ("ffn_gate_inp.weight", "ffn.gate.weight", (mixture.experts, width)),
        ("ffn_gate_tid2eid.weight", "ffn.gate.tid2eid", (config.vocab_size, mixture.routing.used))
        if index < config.hash_layers
        else ("exp_probs_b.bias", "ffn.gate.bias", (mixture.experts,)),
    ]
    for ours, theirs in _EXPERT_PARTS.items():
        shape = expert_shape(ours, mixture.width, width)
        listing.append((f"ffn_{ours}_exps.weight", f"ffn.experts.{theirs}", (mixture.experts, *shape)))
        listing.append((f"ffn_{ours}_shexp.weight", f"ffn.shared_experts.{theirs}.weight", shape))
    if ratio := config.ratios[index]:
        listing += _compressor(config, "attn_compressor", "attn.compressor", ratio, latent)
    if ratio == FINE:
        listing += [
            *_compressor(config, "indexer_compressor", "attn.indexer.compressor", ratio, config.index_dim),
            (
                "indexer.attn_q_b.weight",
                "attn.indexer.wq_b.weight",
                (config.index_heads * config.index_dim, rank),
            ),
            ("indexer.proj.weight", "attn.indexer.weights_proj.weight", (config.index_heads, width)),
        ]
    return listing


def model_tensors(config: DeepSeek4Config) -> Listing:
    table = config.vocab_size, config.width
    listing: Listing = [("token_embd.weight", "embed.weight", table)]
    for index in range(config.layers):
        own = layer_tensors(config, index)
        listing += [(f"blk.{index}.{ours}", f"layers.{index}.{theirs}", shape) for ours, theirs, shape in own]
    listing += stream_tensors(config, "output_hc", "hc_head", final=True)
    listing.append(("output_norm.weight", "norm.weight", (config.width,)))
    return listing if config.tied else [*listing, ("output.weight", "head.weight", table)]


def _trunk(config: DeepSeek4Config, checkpoint: Checkpoint) -> Checkpoint:
    """By DeepSeek's names if not by GGUF's, and without what the forward pass never reads."""
    unread = ("mtp.", *(f"layers.{index}.ffn.gate.bias" for index in range(config.hash_layers)))
    if f"blk.{config.layers}.nextn.eh_proj.weight" in checkpoint.tensors:
        unread += (f"blk.{config.layers}.",)
    tensors = {}
    for name, tensor in checkpoint.tensors.items():
        name = name.removeprefix("model.")
        for saved, official in _RENAMED.items():
            name = name.replace(saved, official)
        if not name.startswith(unread):
            tensors[name] = tensor
    return replace(checkpoint, tensors=tensors)


def gather_weights(config: DeepSeek4Config, checkpoint: Checkpoint) -> dict[str, StoredTensor]:
    """By GGUF name, rounded as the checkpoint asks."""
    assert config.mixture
    inventory, gguf, count = (
        Inventory(_trunk(config, checkpoint)),
        checkpoint.format == "gguf",
        config.mixture.experts,
    )
    for index in range(config.layers if gguf else 0):
        regroup(inventory, config.mixture, config.width, f"blk.{index}.")
    weights = {}
    for ours, theirs, shape in model_tensors(config):
        if not gguf and ours.endswith("_exps.weight"):
            stem, _, part = theirs.rpartition(".")
            inventory.stack(theirs, [f"{stem}.{number}.{part}.weight" for number in range(count)], *shape[1:])
        weights[ours] = tensor = replace(inventory.take(ours if gguf else theirs, *shape), name=ours)
        if "tid2eid" in ours and not np.isin(tensor.floats(), np.arange(count)).all():
            raise ModelError(
                f"{checkpoint.path}: damaged: tensor {ours} names experts other than 0 to {count - 1}"
            )
    inventory.finish("head.weight")
    return round_weights(weights, config, checkpoint.quant)
