"""A drafter as one GGUF file in llama.cpp's `dflash` layout. docs/training.md has the format."""

import json
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from forerun.contracts.ops import SILU
from forerun.drafters.dspark.files import VERSION, signature
from forerun.drafters.tensors import HEAD
from forerun.models import Architecture
from forerun.text.tokenizer.folder_vocabulary import read_folder_vocabulary
from forerun.train.network import Network, NetworkConfig
from forerun.train.student import NO_TABLES
from forerun.util.files import replacing
from forerun.weights import quant
from forerun.weights.checkpoint import Checkpoint
from forerun.weights.drafter_search import REJECTED
from forerun.weights.stored import ROUNDED_VALUES

_SHAPE_KEYS = {
    "width": "embedding_length",
    "layers": "block_count",
    "ffn": "feed_forward_length",
    "heads": "attention.head_count",
    "kv_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "block": "block_size",
    "theta": "rope.freq_base",
    "eps": "attention.layer_norm_rms_epsilon",
}


class Calibration(NamedTuple):
    """The confidence at position `k` is `sigmoid(logit / temperatures[k] + biases[k])`."""

    temperatures: NDArray[np.floating]
    biases: NDArray[np.floating]

    def confidences(self, logits: NDArray[np.floating]) -> NDArray[np.floating]:
        return np.asarray(0.5 + 0.5 * np.tanh(0.5 * (logits / self.temperatures + self.biases)))


class Export(NamedTuple):
    network: Network
    calibration: Calibration
    vocabulary: Tensor | None
    """The ids worth drafting, ascending. None is all."""
    tables: Mapping[str, Tensor] = NO_TABLES
    """As `Student` takes them."""


def stored_kind(name: str, tensor: Tensor) -> str:
    if tensor.ndim != 2 or tensor.shape[1] % 32 or name.startswith("conf_proj"):
        return "F32"
    # The taps' channels differ greatly in size, and so do the columns that read them.
    return "Q4_0" if name.startswith(("blk", "markov_w")) and "conv" not in name else "Q8_0"


def round_q4_0(weight: Tensor) -> Tensor:
    """The values that Q4_0 would store."""
    blocks = weight.view(-1, 32)
    step = blocks.gather(1, blocks.abs().argmax(1, keepdim=True)) / -8
    codes = (blocks * torch.where(step == 0, 0, 1 / step) + 8.5).floor().clamp(0, 15)
    return ((codes - 8) * step.half().float()).view_as(weight)


def stored_tensors(network: Network) -> dict[str, tuple[str, NDArray[np.uint8]]]:
    """Each tensor's type, and its rows as bytes."""
    tensors = {name: tensor.cpu() for name, tensor in network.state_dict().items()}
    scale = tensors.pop("tap_scale")
    # A norm follows, so a common factor changes nothing. This one keeps Q8_0's F16 scales normal numbers.
    tensors["fc.weight"] = tensors["fc.weight"] * scale / scale.median().clamp(max=1)
    return {name: _stored(name, tensor) for name, tensor in tensors.items()}


def _stored(name: str, tensor: Tensor) -> tuple[str, NDArray[np.uint8]]:
    kind, values = stored_kind(name, tensor), tensor.float().numpy()
    if kind == "F32":
        return kind, np.ascontiguousarray(values).view(np.uint8)
    with ThreadPoolExecutor() as pool:
        pieces = np.array_split(values, max(1, min(len(values), values.size // ROUNDED_VALUES)))
        return kind, np.concatenate([*pool.map(partial(quant.quantize, kind), pieces)])


def load_tensors(network: Network, tensors: Mapping[str, NDArray[np.float32]]) -> None:
    state = {"tap_scale": torch.ones_like(network.tap_scale)}
    for name, parameter in network.named_parameters():
        state[name] = torch.tensor(tensors[name]).view_as(parameter)
    network.load_state_dict(state)


def round_as_stored(network: Network, stored: Mapping[str, tuple[str, NDArray[np.uint8]]]) -> None:
    """`stored` is its `stored_tensors`."""
    with ThreadPoolExecutor() as pool:
        values = pool.map(lambda tensor: quant.dequantize(*tensor), stored.values())
        load_tensors(network, dict(zip(stored, values, strict=True)))


def write_export(
    path: Path,
    export: Export,
    tensors: Mapping[str, tuple[str, NDArray[np.uint8]]],
    checkpoint: Checkpoint,
    architecture: Architecture,
    *,
    rejected: bool = False,
) -> None:
    """`tensors` is `stored_tensors` of the export's network. A `rejected` drafter is used only if named."""
    shape = export.network.shape
    keys: dict[str, Any] = {
        "general.name": f"{checkpoint.name} DSpark",
        **{f"dflash.{key}": getattr(shape, field) for field, key in _SHAPE_KEYS.items()},
        "dflash.attention.value_length": shape.head_dim,
        "dflash.context_length": architecture.max_context,
        # llama.cpp names the layer that a tap enters.
        "dflash.target_layers": [tap + 1 for tap in shape.taps],
        "dflash.sample_from_anchor": not shape.first_row,
        **{f"dflash.{key}": value for key, value in _unusual_keys(shape).items()},
        **_tokenizer_keys(checkpoint, shape.vocab_size),
        "tokenizer.ggml.mask_token_id": shape.mask_token,
        "forerun.drafter.version": VERSION,
        "forerun.drafter.target": checkpoint.name,
        "forerun.drafter.target_signature": signature(architecture),
        "forerun.drafter.confidence_temperatures": export.calibration.temperatures.tolist(),
        "forerun.drafter.confidence_biases": export.calibration.biases.tolist(),
        **({REJECTED: True} if rejected else {}),
    }
    tensors = {**tensors, **{name: _stored(name, table) for name, table in export.tables.items()}}
    if shape.frequencies:
        plain = shape.theta ** -np.linspace(0, 1, len(shape.frequencies), endpoint=False)
        divisors = torch.from_numpy(plain / np.maximum(shape.frequencies, 1e-30))
        tensors["rope_freqs.weight"] = _stored("rope_freqs.weight", divisors)
    ids = None if export.vocabulary is None else export.vocabulary.cpu().numpy()
    if ids is not None and HEAD not in tensors:
        keys["forerun.drafter.vocabulary"] = ids.tolist()
    elif ids is not None:  # a head of its own keeps only those tokens' rows
        for name in tensors.keys() & {HEAD, "markov_w2.weight"}:
            tensors[name] = tensors[name][0], tensors[name][1][ids]
        tensors["d2t"] = "I64", ids.view(np.uint8)

    with replacing(path) as temporary:
        writer = gguf.GGUFWriter(temporary, "dflash")
        try:
            for key, value in keys.items():
                kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
                writer.add_key_value(key, value, kind)
            for name, (stored, rows) in tensors.items():
                writer.add_tensor(name, rows, raw_dtype=gguf.GGMLQuantizationType[stored])
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_tensors_to_file()
        finally:
            writer.close()


def _unusual_keys(shape: NetworkConfig) -> dict[str, Any]:
    keys: dict[str, Any] = {
        name: float(value)
        for name in ("embedding_scale", "logit_scale")
        if (value := getattr(shape, name)) != 1
    }
    if spec := shape.dflash2:
        keys |= {"conv_kernel_size": spec.kernel_size, "conv_group_size": spec.group_size}
        keys |= {"selector_rank": spec.rank, "selector_top_k": spec.top_k} if spec.top_k else {}
    if any(shape.windows):
        keys["attention.sliding_window"] = max(shape.windows)
        keys["attention.sliding_window_pattern"] = [window > 0 for window in shape.windows]
    if any(shape.causal):
        keys["attention.causal"] = all(shape.causal) or [*shape.causal]
    if shape.logit_softcap:
        keys["final_logit_softcapping"] = float(shape.logit_softcap)
    if shape.attention_scale:
        keys["attention.scale"] = float(shape.attention_scale)
    if shape.activation != SILU:
        keys["hidden_activation"] = "gelu_pytorch_tanh"
    if shape.frequencies:
        keys["rope.dimension_count"] = 2 * len(shape.frequencies)
    if shape.rope_magnitude != 1:  # only YaRN has a key for it; with no factor, YaRN changes nothing else
        keys |= {"rope.scaling.type": "yarn", "rope.scaling.yarn_attn_factor": float(shape.rope_magnitude)}
    return keys


def _tokenizer_keys(checkpoint: Checkpoint, vocab_size: int) -> dict[str, Any]:
    """llama.cpp wants a drafter to carry the vocabulary, though it encodes no text with it."""
    if checkpoint.format == "gguf":
        return {
            key: value
            for key, value in checkpoint.metadata.items()
            if key.startswith("tokenizer.ggml.") and value != [] and not (type(value) is int and value < 0)
        }
    described = json.loads(read_folder_vocabulary(checkpoint.path).codec.to_str())
    model, added = described["model"], described.get("added_tokens", [])
    vocab = model["vocab"]  # a Unigram model lists pieces with their scores
    pieces = vocab.items() if isinstance(vocab, dict) else ((entry[0], i) for i, entry in enumerate(vocab))
    kinds = gguf.TokenType
    named = {token: (piece, kinds.NORMAL) for piece, token in pieces} | {
        each["id"]: (each["content"], kinds.CONTROL if each["special"] else kinds.USER_DEFINED)
        for each in added
    }
    entries = [named.get(token, (f"[PAD{token}]", kinds.UNUSED)) for token in range(vocab_size)]
    keys: dict[str, Any] = {
        "model": "llama",
        "pre": "default",
        "tokens": [piece for piece, _ in entries],
        "token_type": [int(kind) for _, kind in entries],
    }
    if "ByteLevel" in json.dumps(described["decoder"]):
        merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in model.get("merges", [])]
        keys |= {"model": "gpt2", "merges": merges}
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items() if value}
