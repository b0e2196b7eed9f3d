"""Which architectures there are, and how a checkpoint becomes one."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from forerun.core.model import Model
from forerun.core.ops import Backend, StateSpec
from forerun.core.stored import StoredTensor
from forerun.formats import Checkpoint
from forerun.formats.disk import quoted
from forerun.models.fields import Fields
from forerun.models.llama import Llama, LlamaConfig
from forerun.models.llama_config import config_from_gguf, config_from_json
from forerun.models.llama_weights import gather_weights, really_tied

SUPPORTED = ("llama", "mistral", "qwen2", "qwen3")
"""As `model_type` in `config.json`, or `general.architecture` in a GGUF (where Mistral is `llama`)."""


@dataclass(frozen=True)
class Architecture:
    """A model that is known to be whole and supported, and is on no device yet."""

    name: str
    config: LlamaConfig
    weights: Mapping[str, StoredTensor] = field(repr=False)
    """By GGUF name, as they will be loaded: rounded if asked, and q and k rows in transformers' order."""

    @property
    def vocab_size(self) -> int:
        return self.config.vocab_size

    @property
    def max_context(self) -> int:
        return self.config.max_context

    @property
    def state(self) -> StateSpec:
        return self.config.state

    def build(self, backend: Backend, context: int) -> Model:
        """Declare the weights, for positions below `context`. The caller then calls `backend.load()`."""
        return Llama(backend, self.config, self.weights, context)


def read_architecture(checkpoint: Checkpoint) -> Architecture:
    """Check the settings, and every tensor's name and shape. No large tensor is read."""
    if checkpoint.format == "gguf":
        keys = Fields(checkpoint.metadata, str(checkpoint.path))
        keys.only("general.type", "model")
        name = _family(keys, "general.architecture")
        config = config_from_gguf(name, replace(keys, prefix=f"{name}."), checkpoint.tensors)
    else:
        config = vet_config(checkpoint.metadata, str(checkpoint.path / "config.json"))
        name = checkpoint.metadata["model_type"]
        config = replace(config, tied=config.tied and really_tied(checkpoint))
    return Architecture(name, config, gather_weights(name, config, checkpoint))


def vet_config(values: Mapping[str, Any], source: str) -> LlamaConfig:
    """Check a `config.json` alone. Given to `open_checkpoint`, it saves fetching a model that cannot run."""
    config = Fields(values, source)
    return config_from_json(_family(config, "model_type"), config)


def _family(fields: Fields, key: str) -> str:
    name = fields.get(key)
    if not isinstance(name, str):
        raise fields.bad(key, "the name of an architecture")
    if name not in SUPPORTED:
        raise fields.error(
            f"the architecture {quoted(name)} is not supported; the supported ones are {', '.join(SUPPORTED)}"
        )
    return name
