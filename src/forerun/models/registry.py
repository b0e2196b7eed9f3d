"""Which architectures there are, and how a checkpoint becomes one."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from forerun.contracts.extras import require
from forerun.contracts.ops import Backend, StateSpec
from forerun.models import deepseek4_config, deepseek4_weights, qwen35_config, qwen35_weights
from forerun.models.deepseek4 import DeepSeek4, DeepSeek4Config
from forerun.models.experts_files import mixture_from_gguf
from forerun.models.fields import Fields
from forerun.models.llama import Llama, LlamaConfig
from forerun.models.llama_config import config_from_gguf, config_from_json, sparse_config_from_json
from forerun.models.llama_weights import gather_weights, really_tied
from forerun.models.qwen35 import Qwen35, Qwen35Config
from forerun.models.traffic import weights_read
from forerun.weights.checkpoint import Checkpoint
from forerun.weights.disk import quoted
from forerun.weights.stored import StoredTensor

SUPPORTED = ("llama", "mistral", "qwen2", "qwen3", "qwen3moe", "qwen35", "qwen35moe", "deepseek4")
"""As `model_type` in `config.json`, or `general.architecture` in a GGUF (where Mistral is `llama`)."""

_OTHER_NAMES = {
    "deepseek_v4": "deepseek4",
    "qwen3_moe": "qwen3moe",
    "qwen3_5": "qwen35",
    "qwen3_5_text": "qwen35",
    "qwen3_5_moe": "qwen35moe",
    "qwen3_5_moe_text": "qwen35moe",
}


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

    def bytes_read(self, rows: int = 1) -> int:
        """Of the weights as stored, what a step of so many rows is expected to read."""
        routed, dense = self._sizes
        return dense + round(routed * (self.config.mixture.touched(rows) if self.config.mixture else 0))

    @cached_property
    def _sizes(self) -> tuple[int, int]:
        """Of the routed experts, and of all else but the tables from which a row reads only its own line."""
        dense, routed = weights_read({name: tensor.nbytes for name, tensor in self.weights.items()})
        return routed, dense

    def build(self, backend: Backend, context: int) -> Llama:
        """Declare the weights, for positions below `context`. The caller then calls `backend.load()`."""
        require(backend, self.weights.values(), *self.config.extras)
        if isinstance(self.config, DeepSeek4Config):
            return DeepSeek4(backend, self.config, self.weights, context)
        network = Qwen35 if isinstance(self.config, Qwen35Config) else Llama
        return network(backend, self.config, self.weights, context)


def read_architecture(checkpoint: Checkpoint) -> Architecture:
    """Check the settings, and every tensor's name and shape. No large tensor is read."""
    if checkpoint.format == "gguf":
        keys = Fields(checkpoint.metadata, str(checkpoint.path))
        keys.only("general.type", "model")
        name = _family(keys, "general.architecture")
        config = _config_from_gguf(name, replace(keys, prefix=f"{name}."), checkpoint.tensors)
    else:
        config = vet_config(checkpoint.metadata, str(checkpoint.path / "config.json"))
        name = _family(Fields(checkpoint.metadata, ""), "model_type")
        checkpoint = qwen35_weights.language_model(checkpoint) if name.startswith("qwen35") else checkpoint
        config = replace(config, tied=config.tied and really_tied(checkpoint))
    if isinstance(config, DeepSeek4Config):
        return Architecture(name, config, deepseek4_weights.gather_weights(config, checkpoint))
    if isinstance(config, Qwen35Config):
        return Architecture(name, config, *qwen35_weights.gather_weights(config, checkpoint))
    return Architecture(name, config, gather_weights(name, config, checkpoint))


def vet_config(values: Mapping[str, Any], source: str) -> LlamaConfig:
    """Check a `config.json` alone. Given to `open_checkpoint`, it saves fetching a model that cannot run."""
    config = Fields(values, source)
    family = _family(config, "model_type")
    if family == "deepseek4":
        return deepseek4_config.config_from_json(config)
    if family.startswith("qwen35"):
        return qwen35_config.config_from_json(config, sparse=family == "qwen35moe")
    return sparse_config_from_json(config) if family == "qwen3moe" else config_from_json(family, config)


def _config_from_gguf(family: str, keys: Fields, tensors: Mapping[str, StoredTensor]) -> LlamaConfig:
    if family == "deepseek4":
        return deepseek4_config.config_from_gguf(keys, tensors)
    if family.endswith("moe"):
        mixture, dense = mixture_from_gguf(keys, shared=family == "qwen35moe")
        return replace(_config_from_gguf(family.removesuffix("moe"), dense, tensors), mixture=mixture)
    if family == "qwen35":
        return qwen35_config.config_from_gguf(keys, tensors)
    return config_from_gguf(family, keys, tensors)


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
