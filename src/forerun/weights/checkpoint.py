"""A model's files, opened: the settings they hold, and their tensors, not yet read."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeAlias

from forerun.weights.stored import StoredTensor

QUANTS = ("q8_0", "q4_0", "none")
"""What safetensors matrices can be rounded to, the default first."""

Vet: TypeAlias = Callable[[Mapping[str, Any], str], object]
"""Given a `config.json` or GGUF's keys, and a name for messages, raises `ModelError` if it cannot run."""


@dataclass(frozen=True)
class Checkpoint:
    name: str
    """For people: a repository, or the file's or folder's name."""
    path: Path
    """The first GGUF shard, or the folder."""
    format: Literal["gguf", "safetensors"]
    metadata: Mapping[str, Any] = field(repr=False)
    """GGUF's keys in full, with arrays as lists; or `config.json`."""
    tensors: Mapping[str, StoredTensor] = field(repr=False)
    """By the file's own names."""
    quant: str | None = None
    """What the matrices are to be rounded to as they load. None keeps them as stored."""
    remote: bool = False
    """Whether the weights are still on the hub. `path` is then where they would be cached."""
