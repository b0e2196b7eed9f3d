"""The models that have a short name, and the best drafter of each. The data is `catalogue.toml`."""

import re
import tomllib
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from forerun.weights.checkpoint import Checkpoint
from forerun.weights.listing import type_in


@dataclass(frozen=True)
class CatalogueEntry:
    """`catalogue.toml` explains the fields."""

    names: list[str]
    source: str
    base: str
    architecture: str
    parameters: float
    bits: float
    active: float | None = None
    shape: list[int] | None = None
    drafter: str | None = None
    drafter_gb: float = 0.0
    shipped_drafter: bool = False
    suggest: bool = True
    downloaded: bool = False

    @property
    def nbytes(self) -> int:
        """Of the weights, as they are loaded."""
        return round(self.parameters * 1e9 * self.bits / 8)

    @property
    def bytes_read(self) -> int:
        """By a step of plain decoding, with a short context."""
        return round((self.active or self.parameters) * 1e9 * self.bits / 8)


@cache
def entries() -> tuple[CatalogueEntry, ...]:
    data = tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))
    return tuple(CatalogueEntry(**entry) for entry in data["model"])


def short_names() -> list[str]:
    return [name for entry in entries() for name in entry.names]


def expand(text: str) -> str | None:
    """The source of a short name, which may end in a weight type, as `qwen3:8b-q8_0` does."""
    wanted = text.lower().removesuffix(":latest")
    sources = {name: entry.source for entry in entries() for name in entry.names}
    if wanted in sources:
        return sources[wanted]
    if (typed := re.fullmatch(r"(.+)[-:](\w+)", wanted)) and typed[1] in sources and type_in(typed[2]):
        return f"{sources[typed[1]].partition(':')[0]}:{typed[2].upper()}"
    return None


def _squeezed(name: str) -> str:
    return re.sub(r"[^a-z0-9.]", "", name.lower())


def _shape(checkpoint: Checkpoint) -> list[object]:
    keys = checkpoint.metadata
    if checkpoint.format == "gguf":
        family, table = keys.get("general.architecture"), checkpoint.tensors.get("token_embd.weight")
        return [
            keys.get(f"{family}.block_count"),
            keys.get(f"{family}.embedding_length"),
            table and table.rows,
        ]
    keys = text if isinstance(text := keys.get("text_config"), dict) else keys
    return [keys.get("num_hidden_layers"), keys.get("hidden_size"), keys.get("vocab_size")]


def entry_for(checkpoint: Checkpoint) -> CatalogueEntry | None:
    """The entry of which this is a copy, in any quantization: by one of its names, or else by its shape."""
    shape = _shape(checkpoint)
    keys = ("general.name", "general.base_model.0.name", "_name_or_path")
    names = [checkpoint.name, checkpoint.path.name, *(str(checkpoint.metadata.get(key)) for key in keys)]
    squeezed = " ".join(map(_squeezed, names))
    possible = [entry for entry in entries() if entry.shape in (None, shape)]
    by_name = [each for each in possible if _squeezed(each.base) in squeezed or checkpoint.name in each.names]
    by_shape = [entry for entry in possible if entry.shape]
    return max(by_name, key=lambda entry: len(entry.base), default=next(iter(by_shape), None))
