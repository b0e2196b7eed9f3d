"""Finds the `ModelSize` of whatever names a model, from its family's tensor listing. No weight is read."""

import math
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from forerun.bench.traffic import ModelSize, Weight
from forerun.contracts.errors import ModelError
from forerun.contracts.progress import Progress
from forerun.models.architecture import read_config
from forerun.models.common.rope import LONG_ROPE_TENSORS
from forerun.models.common.traffic import BUFFERS
from forerun.models.source import Source
from forerun.weights.disk import WeightFile, quoted
from forerun.weights.folder import CONFIG, read_json
from forerun.weights.gguf_files import model_name, shard_names
from forerun.weights.gguf_header import read_listing
from forerun.weights.source import open_checkpoint
from forerun.weights.stored import StoredTensor


class Bits(NamedTuple):
    """For each weight, scales included. Vectors and filters have 32."""

    dense: float
    experts: float
    head: float

    @classmethod
    def of(cls, quant: str | None) -> "Bits":
        """As Forerun rounds safetensors."""
        bits = {"q4_0": 4.5, "none": 16.0}.get(quant or "", 8.5)
        return cls(bits, bits, max(bits, 8.5))


class _Found(Exception):
    """Stops a download once the config is there."""


def _stop_at_config(metadata: Mapping[str, Any], source: str) -> None:
    if "general.architecture" not in metadata:
        raise _Found(metadata, source)


def is_config(model: str) -> bool:
    return model.lower().endswith(".json")


def described_size(model: str, bits: Bits, progress: Progress | None = None) -> ModelSize:
    """`bits` applies to a config. Of a model on the hub, only the config or the header is fetched."""
    path = Path(model)
    config = path if is_config(model) else path / CONFIG
    if is_config(model) or (os.path.isfile(config) and not any(path.glob("*.gguf"))):  # noqa: PTH113
        name = config.resolve().parent.name if config.name == CONFIG else config.stem
        return size_of_config(read_json(config), str(config), name, bits)
    if os.path.isfile(path) and path.suffix != ".safetensors":  # noqa: PTH113 (never raises)
        return size_of_header(path)
    try:
        return loaded_size(
            Source(open_checkpoint(model, progress=progress, vet=_stop_at_config, headers_only=True))
        )
    except _Found as found:
        values, source = found.args
        return size_of_config(values, source, model, bits)


def loaded_size(source: Source) -> ModelSize:
    """With the weights as they will be loaded."""
    tensors = source.architecture.weights.items()
    weights = {name: Weight(math.prod(tensor.shape), tensor.nbytes) for name, tensor in tensors}
    return ModelSize(source.name, weights, source.architecture.config)


def size_of_config(values: Mapping[str, Any], source: str, name: str, bits: Bits) -> ModelSize:
    family, config = read_config(values, source)
    head = "token_embd.weight" if config.tied else "output.weight"

    def weight(tensor: str, shape: tuple[int, ...]) -> Weight:
        each = bits.head if tensor == head else bits.experts if "_exps" in tensor else bits.dense
        exact, count = len(shape) == 1 or "conv1d" in tensor, math.prod(shape)
        return Weight(count, round(count * (32 if exact else each) / 8))

    listing = (entry for entry in family.tensors(config) if not any(word in entry.name for word in BUFFERS))
    return ModelSize(name, {entry.name: weight(entry.name, entry.shape) for entry in listing}, config)


def size_of_header(path: Path) -> ModelSize:
    """The file may end with its header, and its tensors may be of types that Forerun cannot multiply."""
    import gguf

    block_sizes = {kind.name: size for kind, size in gguf.GGML_QUANT_SIZES.items()}
    listings = [read_listing(WeightFile.at(path.with_name(name))) for name in shard_names(path.name)]
    metadata, entries = listings[0][0], [entry for _, entries in listings for entry in entries]
    if metadata.get("split.count", 0) not in range(len(listings) + 1):
        raise ModelError(
            f"{path}: this is one of several shards, so its name must end as in -00001-of-00003.gguf"
        )

    def unread(start: int, stop: int) -> NoReturn:
        raise AssertionError("only the header is known")

    tensors = {name: StoredTensor(name, kind, shape, name, unread) for name, kind, shape, _ in entries}
    for name in "rope_freqs.weight", *LONG_ROPE_TENSORS:  # their values change no size
        tensors.pop(name, None)
    metadata = {key: value for key, value in metadata.items() if not key.endswith("scaling.attn_factor")}
    _, config = read_config(metadata, str(path), tensors)
    heads = (index for index in range(1, config.depth) if f"blk.{index}.nextn.eh_proj.weight" in tensors)
    config = replace(config, layers=config.layers[: next(heads, None)])  # without any drafting head
    layers = (f"blk.{index}." for index in range(config.depth))
    trunk = ("token_embd", "per_layer_", "output", *layers)
    weights = {}
    for name, kind, shape, _ in entries:
        if kind not in block_sizes:
            raise ModelError(f"{path}: tensor {quoted(name)} has type {kind}, whose size is not known")
        if name.startswith(trunk):
            (block, block_bytes), values = block_sizes[kind], math.prod(shape)
            weights[name] = Weight(values, values // block * block_bytes)
    return ModelSize(model_name(path.name), weights, config)
