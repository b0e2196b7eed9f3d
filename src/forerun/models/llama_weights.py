"""Finds a Llama-family model's tensors in either format, and brings them to one naming and row order."""

from dataclasses import replace

import numpy as np

from forerun.models.experts_files import mixture_tensors, regroup
from forerun.models.llama import LlamaConfig
from forerun.models.llama_config import QKV
from forerun.models.weights import Inventory, Listing, rounded, split_pairs
from forerun.weights.checkpoint import Checkpoint
from forerun.weights.stored import StoredTensor

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"


def layer_tensors(config: LlamaConfig) -> Listing:
    width, ffn = config.width, config.ffn_width
    queries, keys = config.heads * config.head_dim, config.kv_heads * config.head_dim
    modules: Listing = [
        ("attn_norm", "input_layernorm", (width,)),
        ("attn_q", "self_attn.q_proj", (queries, width)),
        ("attn_k", "self_attn.k_proj", (keys, width)),
        ("attn_v", "self_attn.v_proj", (keys, width)),
        ("attn_output", "self_attn.o_proj", (width, queries)),
        ("ffn_norm", "post_attention_layernorm", (width,)),
    ]
    if not config.mixture:
        modules += [
            ("ffn_gate", "mlp.gate_proj", (ffn, width)),
            ("ffn_up", "mlp.up_proj", (ffn, width)),
            ("ffn_down", "mlp.down_proj", (width, ffn)),
        ]
    if config.qk_norm:
        modules += [(f"attn_{part}_norm", f"self_attn.{part}_norm", (config.head_dim,)) for part in "qk"]
    weights = [(f"{ours}.weight", f"{theirs}.weight", shape) for ours, theirs, shape in modules]
    if config.mixture:
        weights += mixture_tensors(config.mixture, width)
    biased = [module for module in modules if module[0] in config.biases]
    return weights + [(f"{ours}.bias", f"{theirs}.bias", shape[:1]) for ours, theirs, shape in biased]


def really_tied(checkpoint: Checkpoint) -> bool:
    """Tied folders often store the head again. Some fine-tunes train that copy, and leave the flag set."""
    table, head = checkpoint.tensors.get(_EMBEDDING), checkpoint.tensors.get(_HEAD)
    if table is None or head is None:
        return True
    if (table.kind, table.shape) != (head.kind, head.shape):
        return False
    samples = np.linspace(0, table.rows - 1, 16, dtype=int).tolist()
    return all(np.array_equal(table.read(row, row + 1), head.read(row, row + 1)) for row in samples)


def gather_weights(family: str, config: LlamaConfig, checkpoint: Checkpoint) -> dict[str, StoredTensor]:
    """By GGUF name, rounded as the checkpoint asks, and with q and k rows in transformers' order."""
    gguf = checkpoint.format == "gguf"
    inventory = Inventory(checkpoint)
    weights: dict[str, StoredTensor] = {}

    def take(ours: str, theirs: str, *shape: int) -> None:
        weights[ours] = replace(inventory.take(ours if gguf else theirs, *shape), name=ours)

    take("token_embd.weight", _EMBEDDING, config.vocab_size, config.width)
    for index in range(config.layers):
        block = f"blk.{index}."
        _unfuse(inventory, config, block)
        if config.mixture:
            regroup(inventory, config.mixture, config.width, block if gguf else f"model.layers.{index}.")
        for ours, theirs, shape in layer_tensors(config):
            take(block + ours, f"model.layers.{index}.{theirs}", *shape)
            if gguf and family == "llama" and ours.startswith(("attn_q.", "attn_k.")):
                weights[block + ours] = split_pairs(weights[block + ours], config.head_dim)
    take("output_norm.weight", "model.norm.weight", config.width)
    if not config.tied:
        take("output.weight", _HEAD, config.vocab_size, config.width)
    inventory.finish("rope_freqs.weight", "rotary_emb.inv_freq", _HEAD)
    return round_weights(weights, config, checkpoint.quant)


def round_weights(
    weights: dict[str, StoredTensor], config: LlamaConfig, quant: str | None
) -> dict[str, StoredTensor]:
    if quant is None:
        return weights
    # The head's errors reach the logits directly, so it keeps eight bits whatever the rest has.
    head, kind = "token_embd.weight" if config.tied else "output.weight", quant.upper()
    return {name: rounded(tensor, "Q8_0" if name == head else kind) for name, tensor in weights.items()}


def _unfuse(inventory: Inventory, config: LlamaConfig, block: str) -> None:
    """llama.cpp's converter can store q, k and v as one tensor."""
    rows = [heads * config.head_dim for heads in (config.heads, config.kv_heads, config.kv_heads)]
    for suffix, columns in ((".weight", [config.width]), (".bias", [])):
        parts = {block + name + suffix: count for name, count in zip(QKV, rows, strict=True)}
        inventory.split(f"{block}attn_qkv{suffix}", parts, *columns)
