"""The GGUFs in tests/data, which llama.cpp's converter wrote (see tools/make_gguf_fixtures.py).

They are BF16, which holds the tiny models' weights exactly.
"""

from pathlib import Path
from typing import NamedTuple

from tests.support.deepseek import deepseek_folder
from tests.support.families import CONFIGS, family_folder
from tests.support.hybrid import hybrid_folder
from tests.support.sparse import sparse_folder
from tests.support.tiny import fill_vocabulary, tiny_folder

DATA = Path(__file__).resolve().parents[1] / "data"

_SMALL = {"hidden_size": 64, "intermediate_size": 64}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024, "beta_fast": 16}


class Converted(NamedTuple):
    family: str
    config: dict
    flags: tuple[str, ...] = ()
    """For the converter."""

    def folder(self, path, **config):
        """The safetensors folder that the GGUF was made from."""
        if self.family in CONFIGS:
            return family_folder(self.family, path, **config)
        if self.family == "qwen35":
            return hybrid_folder(path, **{**self.config, **config})
        if self.family == "deepseek4":
            return deepseek_folder(path, "FP4")
        if self.family in SPARSE:
            return sparse_folder(self.family, path, **config)
        folder = tiny_folder(self.family, path, **{**_SMALL, **self.config, **config})
        if self.family == "gemma3":  # the converter drops the rows of its embedding that have no token
            fill_vocabulary(folder)
        return folder


CONVERTED = {
    "llama3": Converted("llama3", {}),
    "mistral": Converted("mistral", {}),
    "qwen2": Converted("qwen2", {"rope_scaling": _YARN}),
    "qwen3": Converted("qwen3", {"head_dim": 32}),
    "mixtral": Converted("mixtral", {"intermediate_size": 32, "num_local_experts": 3}),
    "smollm3": Converted("smollm3", {"hidden_size": 32, "intermediate_size": 32}),
    "granite": Converted("granite", {}),
    "granitemoe": Converted("granitemoe", {"intermediate_size": 32, "num_local_experts": 3}),
    # A GGUF says nothing of the pattern or the scores' scale, so they are the usual ones.
    "gemma3": Converted(
        "gemma3",
        {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 6}
        | {"sliding_window_pattern": 6, "query_pre_attn_scalar": 16},
    ),
    "llama-fused-split": Converted(
        "llama",
        {"attention_bias": True, "mlp_bias": True, "rope_scaling": {"rope_type": "linear", "factor": 2.0}},
        ("--fuse-qkv", "--split-max-tensors", "12", "--no-tensor-first-split"),
    ),
}

_HYBRID = {"hidden_size": 32, "intermediate_size": 32, "head_dim": 16, "linear_key_head_dim": 8}
HYBRIDS = {
    f"qwen35-x{ratio}-{'mtp' if mtp else 'bare'}": Converted(
        "qwen35",
        _HYBRID | {"ratio": ratio, "mtp": True, "multimodal": ratio == 2, "linear_value_head_dim": 8},
        () if mtp else ("--no-mtp",),
    )
    for ratio in (1, 2, 3)
    for mtp in (False, True)
}
HEAD_ONLY = {"mtp-qwen35-x3": HYBRIDS["qwen35-x3-mtp"]._replace(flags=("--mtp",))}
FUSED_HYBRID = {"qwen35-fused": HYBRIDS["qwen35-x3-mtp"]._replace(flags=("--fuse-qkv",))}
BUILT = {name: Converted(name, {}) for name in CONFIGS}
SPARSE = {family: Converted(family, {}) for family in ("qwen3moe", "qwen35moe")}
DEEPSEEK = {"deepseek4": Converted("deepseek4", {})}


def converted_path(name):
    """The file, or the last of its shards."""
    return max([*DATA.glob(f"{name}.gguf"), *DATA.glob(f"{name}-0*.gguf")])
