"""A drafter as one GGUF file in llama.cpp's `dflash` layout, and back. docs/training.md has the format."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from forerun.drafters.dspark.files import VERSION, signature
from forerun.models import Architecture
from forerun.text.tokenizer.folder_vocabulary import read_folder_vocabulary
from forerun.train.network import Network, NetworkConfig
from forerun.util.files import replacing
from forerun.weights import quant
from forerun.weights.checkpoint import Checkpoint
from forerun.weights.source import open_checkpoint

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


def stored_kind(name: str, tensor: Tensor) -> str:
    if tensor.ndim == 1 or tensor.shape[1] % 32 or name.startswith("conf_proj"):
        return "F32"
    # The taps' channels differ greatly in size, and so do the columns that read them.
    return "Q8_0" if name == "fc.weight" else "Q4_0"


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
    kinds = {name: stored_kind(name, tensor) for name, tensor in tensors.items()}
    return {name: (kind, quant.quantize(kind, tensors[name].numpy())) for name, kind in kinds.items()}


def load_tensors(network: Network, tensors: Mapping[str, NDArray[np.float32]]) -> None:
    state = {"tap_scale": torch.ones_like(network.tap_scale)}
    for name, parameter in network.named_parameters():
        state[name] = torch.tensor(tensors[name]).view_as(parameter)
    network.load_state_dict(state)


def round_as_stored(network: Network) -> None:
    stored = stored_tensors(network)
    load_tensors(network, {name: quant.dequantize(kind, rows) for name, (kind, rows) in stored.items()})


def write_export(
    path: Path,
    export: Export,
    tensors: Mapping[str, tuple[str, NDArray[np.uint8]]],
    checkpoint: Checkpoint,
    architecture: Architecture,
) -> None:
    """`tensors` is `stored_tensors` of the export's network."""
    shape = export.network.shape
    keys: dict[str, Any] = {
        "general.name": f"{checkpoint.name} DSpark",
        **{f"dflash.{key}": getattr(shape, field) for field, key in _SHAPE_KEYS.items()},
        "dflash.attention.value_length": shape.head_dim,
        "dflash.context_length": architecture.max_context,
        # llama.cpp names the layer that a tap enters.
        "dflash.target_layers": [tap + 1 for tap in shape.taps],
        "dflash.sample_from_anchor": True,
        **_tokenizer_keys(checkpoint, shape.vocab_size),
        "tokenizer.ggml.mask_token_id": shape.mask_token,
        "forerun.drafter.version": VERSION,
        "forerun.drafter.target": checkpoint.name,
        "forerun.drafter.target_signature": signature(architecture),
        "forerun.drafter.confidence_temperatures": export.calibration.temperatures.tolist(),
        "forerun.drafter.confidence_biases": export.calibration.biases.tolist(),
    }
    if export.vocabulary is not None:
        keys["forerun.drafter.vocabulary"] = export.vocabulary.tolist()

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


def read_export(path: Path) -> Export:
    """A file that `write_export` wrote, dequantized, on the CPU."""
    file = open_checkpoint(path)
    keys = file.metadata
    vocab_size, rank = file.tensors["markov_w1.weight"].shape
    network = Network(
        NetworkConfig(
            vocab_size=vocab_size,
            rank=rank,
            taps=tuple(layer - 1 for layer in keys["dflash.target_layers"]),
            mask_token=keys["tokenizer.ggml.mask_token_id"],
            **{field: keys[f"dflash.{key}"] for field, key in _SHAPE_KEYS.items()},
        )
    )
    load_tensors(network, {name: tensor.floats() for name, tensor in file.tensors.items()})
    calibration = (np.array(keys[f"forerun.drafter.confidence_{name}"]) for name in Calibration._fields)
    vocabulary = keys.get("forerun.drafter.vocabulary")
    return Export(
        network, Calibration(*calibration), None if vocabulary is None else torch.tensor(vocabulary)
    )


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
