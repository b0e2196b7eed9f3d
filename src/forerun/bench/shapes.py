"""Finds the `ModelSize` of whatever names a model, reading as little as it can."""

import math
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

from forerun.bench.config_shape import Bits, shape_of_config
from forerun.bench.gguf_shape import shape_of_gguf
from forerun.bench.traffic import ModelSize, Weight
from forerun.contracts.progress import Progress
from forerun.loading.source import Source
from forerun.weights.folder import CONFIG, read_json
from forerun.weights.source import open_checkpoint


class _Found(Exception):
    """Stops a download once the config is there."""


def _stop(config: Mapping[str, Any], source: str) -> NoReturn:
    raise _Found(config, source)


def is_config(model: str) -> bool:
    return model.lower().endswith(".json")


def described_shape(model: str, bits: Bits, progress: Progress | None = None) -> ModelSize:
    """`bits` applies to a config. Only a GGUF on the hub has to be downloaded."""
    path = Path(model)
    config = path if is_config(model) else path / CONFIG
    if is_config(model) or (os.path.isfile(config) and not any(path.glob("*.gguf"))):  # noqa: PTH113
        name = config.resolve().parent.name if config.name == CONFIG else config.stem
        return shape_of_config(read_json(config), str(config), name, bits)
    if os.path.isfile(path) and path.suffix != ".safetensors":  # noqa: PTH113 (never raises)
        return shape_of_gguf(path)
    try:
        return shape_of_gguf(open_checkpoint(model, progress=progress, vet=_stop).path)
    except _Found as found:
        values, source = found.args
        return shape_of_config(values, source, model, bits)


def loaded_shape(source: Source) -> ModelSize:
    """With the weights as they will be loaded."""
    checkpoint = source.checkpoint
    if checkpoint.format == "gguf":
        return shape_of_gguf(checkpoint.path)
    shape = shape_of_config(checkpoint.metadata, str(checkpoint.path / CONFIG), source.name, Bits.of(None))
    tensors = source.architecture.weights.items()
    return replace(
        shape, weights={name: Weight(math.prod(each.shape), each.nbytes) for name, each in tensors}
    )
