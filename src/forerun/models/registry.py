"""Which architectures there are, and how a checkpoint becomes one."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from forerun.core.ops import Backend, StateSpec
from forerun.core.stored import StoredTensor
from forerun.formats import Checkpoint
from forerun.formats.disk import quoted
from forerun.models import qwen35_config, qwen35_weights
from forerun.models.fields import Fields
from forerun.models.llama import Llama, LlamaConfig
from forerun.models.llama_config import config_from_gguf, config_from_json
from forerun.models.llama_weights import gather_weights, really_tied
from forerun.models.qwen35 import Qwen35, Qwen35Config

SUPPORTED = ("llama", "mistral", "qwen2", "qwen3", "qwen35")
"""As `model_type` in `config.json`, or `general.architecture` in a GGUF (where Mistral is `llama`)."""

_OTHER_NAMES = {"qwen3_5": "qwen35", "qwen3_5_text": "qwen35"}


@dataclass(frozen=True)
class Architecture:
    """A model that is known to be whole and supported, and is on no device yet."""

    name: str
    config: LlamaConfig
    weights: Mapping[str, StoredTensor] = field(repr=False)
    """By GGUF name, as they will be loaded: rounded if asked, and q and k rows in transformers' order."""
    mtp: Mapping[str, StoredTensor] = field(default_factory=dict, repr=False)
    """The weights of its own drafting head, if it has one."""

    @property
    def vocab_size(self) -> int:
        return self.config.vocab_size

    @property
    def max_context(self) -> int:
        return self.config.max_context

    @property
    def state(self) -> StateSpec:
        return self.config.state

    def build(self, backend: Backend, context: int) -> Llama:
        """Declare the weights, for positions below `context`. The caller then calls `backend.load()`."""
        network = Qwen35 if isinstance(self.config, Qwen35Config) else Llama
        return network(backend, self.config, self.weights, context)


def read_architecture(checkpoint: Checkpoint) -> Architecture:
    """Check the settings, and every tensor's name and shape. No large tensor is read."""
    if checkpoint.format == "gguf":
        keys = Fields(checkpoint.metadata, str(checkpoint.path))
        keys.only("general.type", "model")
        name = _family(keys, "general.architecture")
        keys, tensors = replace(keys, prefix=f"{name}."), checkpoint.tensors
        hybrid = name == "qwen35"
        config = (
            qwen35_config.config_from_gguf(keys, tensors) if hybrid else config_from_gguf(name, keys, tensors)
        )
    else:
        config = vet_config(checkpoint.metadata, str(checkpoint.path / "config.json"))
        name = _family(Fields(checkpoint.metadata, ""), "model_type")
        checkpoint = qwen35_weights.language_model(checkpoint) if name == "qwen35" else checkpoint
        config = replace(config, tied=config.tied and really_tied(checkpoint))
    if isinstance(config, Qwen35Config):
        return Architecture(name, config, *qwen35_weights.gather_weights(config, checkpoint))
    return Architecture(name, config, gather_weights(name, config, checkpoint))


def vet_config(values: Mapping[str, Any], source: str) -> LlamaConfig:
    """Check a `config.json` alone. Given to `open_checkpoint`, it saves fetching a model that cannot run."""
    config = Fields(values, source)
    family = _family(config, "model_type")
    return qwen35_config.config_from_json(config) if family == "qwen35" else config_from_json(family, config)


def _family(fields: Fields, key: str) -> str:
    name = fields.get(key)
    if not isinstance(name, str):
        raise fields.bad(key, "the name of an architecture")
    name = _OTHER_NAMES.get(name, name)
    if name not in SUPPORTED:
        raise fields.error(
            f"the architecture {quoted(name)} is not supported; the supported ones are {', '.join(SUPPORTED)}"
        )
    return name
