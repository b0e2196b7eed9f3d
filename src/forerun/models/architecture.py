"""From a checkpoint to a model that is known to be whole and supported."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any

from forerun.contracts.backend import Backend, require
from forerun.contracts.errors import ModelError
from forerun.contracts.state import StateSpec
from forerun.layers.transformer import ModelConfig, Transformer
from forerun.layers.weights import Weights
from forerun.models.common.fields import Fields
from forerun.models.common.tensors import TensorReader, is_mtp_alone, language_model, really_tied
from forerun.models.common.traffic import weights_read
from forerun.models.family import Family
from forerun.models.registry import family_named
from forerun.weights.checkpoint import Checkpoint

_ARCHITECTURE = "general.architecture"


@dataclass(frozen=True)
class Architecture:
    """It is on no device yet."""

    family: Family = field(repr=False)
    config: ModelConfig
    weights: Weights = field(repr=False)
    """As they will be loaded: rounded if asked, and q and k rows in transformers' order."""
    mtp: Weights = field(default_factory=dict, repr=False)
    """The weights of its own drafting head, if it has one."""

    @property
    def name(self) -> str:
        return self.family.name

    @property
    def vocab_size(self) -> int:
        return self.config.vocab_size

    @property
    def max_context(self) -> int:
        return self.config.max_context

    @property
    def state(self) -> StateSpec:
        return self.config.state

    def bytes_read(self, rows: int = 1) -> int:
        """Of the weights as stored, what a step of so many rows is expected to read."""
        (dense, routed), mixture = self._sizes, self.config.mixture
        return dense + round(routed * (mixture.touched(rows) if mixture else 0))

    @cached_property
    def _sizes(self) -> tuple[int, int]:
        return weights_read({name: tensor.nbytes for name, tensor in self.weights.items()})

    def build(self, backend: Backend, context: int) -> Transformer:
        """Declare the weights, for positions below `context`. The caller then calls `backend.load()`."""
        require(backend, self.weights.values())
        return self.family.build(backend, self.config, self.weights, context)

    def with_option(self, name: str, value: Any) -> "Architecture | None":
        """With a field of its config changed. None if this family's has no such field."""
        known = name in (each.name for each in fields(self.config))
        return replace(self, config=replace(self.config, **{name: value})) if known else None

    def mtp_from(self, checkpoint: Checkpoint) -> Weights:
        """An MTP head for this model, from a file that holds one and no trunk."""
        assert is_mtp_alone(checkpoint)
        head = TensorReader(language_model(checkpoint, self.family), self.family, self.config).mtp()
        if not head:
            raise ModelError(f"{checkpoint.path}: this MTP head is for a model of another shape or family")
        return head


def read_config(
    metadata: Mapping[str, Any], source: str, tensors: Weights | None = None
) -> tuple[Family, ModelConfig]:
    """From a `config.json`; or from a GGUF's keys and, by their own names, its tensors."""
    settings = Fields(metadata, source)
    if tensors is None:
        family = family_named(settings, "model_type")
        return family, family.from_json(settings)
    family = _gguf_family(settings)
    return family, family.from_gguf(replace(settings, prefix=f"{metadata[_ARCHITECTURE]}."), tensors)


def read_architecture(checkpoint: Checkpoint) -> Architecture:
    """Check the settings, and every tensor's name and shape. No large tensor is read."""
    gguf = checkpoint.format == "gguf"
    source = checkpoint.path if gguf else checkpoint.path / "config.json"
    family, config = read_config(checkpoint.metadata, str(source), checkpoint.tensors if gguf else None)
    checkpoint = language_model(checkpoint, family)
    config = replace(config, tied=config.tied and really_tied(checkpoint))
    reader = TensorReader(checkpoint, family, config)
    weights, mtp = reader.model(), reader.mtp()
    if problem := family.check(config, weights):
        raise ModelError(f"{checkpoint.path}: damaged: {problem}")
    reader.finish()
    return Architecture(family, config, weights, mtp)


def vet_config(values: Mapping[str, Any], source: str) -> None:
    """Check a `config.json` or a GGUF's keys alone. It saves fetching a model that cannot run."""
    if _ARCHITECTURE in values:
        _gguf_family(Fields(values, source))
    else:
        read_config(values, source)


def _gguf_family(keys: Fields) -> Family:
    keys.only("general.type", "model")
    return family_named(keys, _ARCHITECTURE)
