"""BERT: learnt positions, attention in both directions, and a layer norm after each residual sum."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

from forerun.contracts.backend import Backend, require
from forerun.contracts.batch import Rows, Tensor
from forerun.contracts.ops import Ops
from forerun.contracts.state import Cache, KeyValues
from forerun.layers.attention import QKV
from forerun.layers.weights import Entry, Listing, Norm, Projections, Scope, Weights, modules, prefixed
from forerun.models.common.config import (
    EPS_RANGE,
    MAX_HEAD_DIM,
    MAX_HEADS,
    MAX_LAYERS,
    MAX_VOCABULARY,
    MAX_WIDTH,
    vocabulary_of,
)
from forerun.models.common.fields import Fields
from forerun.models.common.inventory import Inventory, rounded
from forerun.models.embedding.encoder import EncoderArchitecture
from forerun.weights.checkpoint import Checkpoint
from forerun.weights.stored import StoredTensor

NAME = "bert"

MAX_POSITIONS = 1 << 15
MAX_TOKEN_TYPES = 16

_RENAMES = {r"^bert\.": "", r"\.gamma$": ".weight", r"\.beta$": ".bias"}
_UNUSED = ("pooler.", "cls.predictions.", "cls.seq_relationship.", "embeddings.position_ids")
"""What pretraining left behind. Sentence embeddings come from the last layer."""


@dataclass(frozen=True, kw_only=True)
class BertConfig:
    vocab_size: int
    max_context: int
    token_types: int
    layers: int
    width: int
    ffn_width: int
    heads: int
    eps: float

    @property
    def head_dim(self) -> int:
        return self.width // self.heads


def is_bert(metadata: Mapping[str, Any]) -> bool:
    return bool(metadata.get("general.architecture", metadata.get("model_type")) == NAME)


def config_from_json(config: Fields) -> BertConfig:
    config.only("hidden_act", "gelu")
    config.only("position_embedding_type", "absolute")
    config.only("is_decoder", False)
    if "Classification" in str(config.get("architectures")):
        raise config.bad("architectures", "an encoder, since classifiers and rerankers are not supported")
    width = config.integer("hidden_size", 1, MAX_WIDTH)
    return BertConfig(
        vocab_size=config.integer("vocab_size", 1, MAX_VOCABULARY),
        max_context=config.integer("max_position_embeddings", 2, MAX_POSITIONS, 512),
        token_types=config.integer("type_vocab_size", 1, MAX_TOKEN_TYPES, 2),
        layers=config.integer("num_hidden_layers", 1, MAX_LAYERS),
        width=width,
        ffn_width=config.integer("intermediate_size", 1, MAX_WIDTH),
        heads=_heads(config, "num_attention_heads", width),
        eps=config.number("layer_norm_eps", *EPS_RANGE, 1e-12),
    )


def _config_from_gguf(keys: Fields, tensors: Weights) -> BertConfig:
    keys.only("attention.causal", False)
    width, types = keys.integer("embedding_length", 1, MAX_WIDTH), tensors.get("token_types.weight")
    return BertConfig(
        vocab_size=vocabulary_of(keys, tensors),
        max_context=keys.integer("context_length", 2, MAX_POSITIONS),
        token_types=min(types.rows, MAX_TOKEN_TYPES) if types else 2,
        layers=keys.integer("block_count", 1, MAX_LAYERS),
        width=width,
        ffn_width=keys.integer("feed_forward_length", 1, MAX_WIDTH),
        heads=_heads(keys, "attention.head_count", width),
        eps=keys.number("attention.layer_norm_epsilon", *EPS_RANGE),
    )


def _heads(fields: Fields, key: str, width: int) -> int:
    heads = fields.integer(key, 1, MAX_HEADS)
    if width % (2 * heads) or width // heads > MAX_HEAD_DIM:
        raise fields.bad(key, f"a count that cuts {width} into even heads of at most {MAX_HEAD_DIM:,}")
    return heads


def _tensors(config: BertConfig) -> Listing:
    width, hidden = config.width, config.ffn_width
    layer = [
        ("attn_q", "attention.self.query", (width, width)),
        ("attn_k", "attention.self.key", (width, width)),
        ("attn_v", "attention.self.value", (width, width)),
        ("attn_output", "attention.output.dense", (width, width)),
        ("attn_output_norm", "attention.output.LayerNorm", (width,)),
        ("ffn_up", "intermediate.dense", (hidden, width)),
        ("ffn_down", "output.dense", (width, hidden)),
        ("layer_output_norm", "output.LayerNorm", (width,)),
    ]
    listing = modules(
        [
            ("token_embd", "embeddings.word_embeddings", (config.vocab_size, width)),
            ("token_types", "embeddings.token_type_embeddings", (config.token_types, width)),
            ("position_embd", "embeddings.position_embeddings", (config.max_context, width)),
            ("token_embd_norm", "embeddings.LayerNorm", (width,)),
        ],
        biased=["token_embd_norm"],
    )
    biased = modules(layer, biased=[name for name, _, _ in layer])
    for index in range(config.layers):
        listing += prefixed(biased, f"blk.{index}.", f"encoder.layer.{index}.")
    return listing


def _weights(checkpoint: Checkpoint, config: BertConfig) -> Weights:
    tensors = {}
    for name, tensor in checkpoint.tensors.items():
        for pattern, replacement in _RENAMES.items():
            name = re.sub(pattern, replacement, name)
        if not name.startswith(_UNUSED):
            tensors[name] = tensor
    inventory = Inventory(replace(checkpoint, tensors=tensors))
    inventory.reshape("token_types.weight", (config.width,), (1, config.width))
    for index in range(config.layers):
        for suffix, columns in (("weight", [config.width]), ("bias", [])):
            parts = {f"blk.{index}.{part}.{suffix}": config.width for part in QKV}
            inventory.split(f"blk.{index}.attn_qkv.{suffix}", parts, *columns)

    def taken(entry: Entry) -> StoredTensor:
        stored = inventory.take(
            entry.name if checkpoint.format == "gguf" else entry.folder_name, *entry.shape
        )
        tensor = replace(stored, name=entry.name)
        multiplied = entry.name.startswith("blk.")  # the tables are small, and are only looked up
        return rounded(tensor, checkpoint.quant.upper()) if checkpoint.quant and multiplied else tensor

    weights = {entry.name: taken(entry) for entry in _tensors(config)}
    inventory.finish()
    return weights


class LayerNorm:
    def __init__(self, own: Scope, name: str, eps: float) -> None:
        self.norm, self.bias = Norm(own, name, eps), own.bias(name)

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        return ops.add(self.norm(ops, ops.center(x)), self.bias)


class BertLayer:
    def __init__(self, own: Scope, config: BertConfig) -> None:
        self.scale = config.head_dim**-0.5
        self.qkv, self.output = Projections(own, *QKV), Projections(own, "attn_output")
        self.up, self.down = Projections(own, "ffn_up"), Projections(own, "ffn_down")
        self.attention_norm = LayerNorm(own, "attn_output_norm", config.eps)
        self.output_norm = LayerNorm(own, "layer_output_norm", config.eps)

    def __call__(self, ops: Ops, x: Tensor, rows: Rows[Tensor], cache: Cache) -> Tensor:
        q, k, v = self.qkv(ops, x)
        ops.store(cache, k, v, rows)
        [attended] = self.output(ops, ops.attention(q, cache, rows, self.scale))
        x = self.attention_norm(ops, ops.residual(x, attended))
        [fed] = self.down(ops, ops.gelu(self.up(ops, x)[0]))
        return self.output_norm(ops, ops.residual(x, fed))


class Bert:
    """An input is fed whole, so nothing reads a layer's K/V afterwards, and all layers share one cache."""

    def __init__(self, config: BertConfig, weights: Weights, backend: Backend, context: int) -> None:
        require(backend, weights.values())
        own = Scope(backend, weights)
        self.tokens = backend.table(own.stored("token_embd"))
        first_type = own.stored("token_types").floats()[0]  # the second is for the other text of a pair
        self.positions = backend.constant(own.stored("position_embd").floats()[:context] + first_type)
        self.norm = LayerNorm(own, "token_embd_norm", config.eps)
        self.layers = [BertLayer(own.under(f"blk.{index}."), config) for index in range(config.layers)]

    def __call__(self, ops: Ops, rows: Rows[Tensor], caches: Sequence[Cache]) -> Tensor:
        x = ops.add(ops.embed(self.tokens, rows.tokens), ops.take(self.positions, rows.positions))
        x = self.norm(ops, x)
        for layer in self.layers:
            x = layer(ops, x, rows, caches[0])
        return x


def read_bert(checkpoint: Checkpoint) -> EncoderArchitecture:
    if checkpoint.format == "gguf":
        keys = Fields(checkpoint.metadata, str(checkpoint.path), f"{NAME}.")
        config = _config_from_gguf(keys, checkpoint.tensors)
    else:
        config = config_from_json(Fields(checkpoint.metadata, str(checkpoint.path / "config.json")))
    weights = _weights(checkpoint, config)
    return EncoderArchitecture(
        name=NAME,
        vocab_size=config.vocab_size,
        max_context=config.max_context,
        width=config.width,
        queries=config.width,
        causal=False,
        state=(KeyValues(config.heads, config.head_dim),),
        summary=asdict(config),
        weights=weights,
        build=partial(Bert, config, weights),
    )
