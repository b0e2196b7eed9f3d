"""Logits against transformers'. Run with `-s` to see the distances."""

import os
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from forerun.backends.cpu import CpuBackend
from forerun.backends.reference import ReferenceBackend
from forerun.contracts.errors import ModelError
from forerun.weights.source import open_checkpoint
from tests.support.converted import CONVERTED, converted_path
from tests.support.logits import file_logits, mean_kl, relative_error, transformers_logits
from tests.support.tiny import FAMILIES, tiny_folder

TOKENS = np.random.RandomState(0).randint(0, 288, 100).tolist()  # past a page, and past Mistral's window

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
WINDOW = {"use_sliding_window": True, "sliding_window": 16}
GEMMA_ROPES = {
    "rope_scaling": None,
    "layer_types": ["full_attention", "sliding_attention"],
    "rope_parameters": {
        "full_attention": YARN | {"rope_theta": 5e4},
        "sliding_attention": {"rope_type": "default", "rope_theta": 300.0},
    },
}
VARIANTS = {family: (family, {}) for family in FAMILIES} | {
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "one-kv-head": ("llama", {"num_key_value_heads": 1, "head_dim": 16}),
    "odd-widths": ("llama", {"hidden_size": 72, "intermediate_size": 100, "vocab_size": 291}),
    "linear": ("llama", {"rope_scaling": {"type": "linear", "factor": 4.0}}),
    "yarn": ("qwen3", {"rope_scaling": YARN}),
    "yarn-tuned": ("qwen2", {"rope_scaling": YARN | {"beta_fast": 8, "beta_slow": 2, "truncate": False}}),
    "yarn-factor": ("llama", {"rope_scaling": YARN | {"attention_factor": 0.9}}),
    "yarn-mscale": ("llama", {"rope_scaling": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5}}),
    "rope-parameters": ("llama", {"rope_parameters": YARN | {"rope_theta": 300.0}}),
    "mistral-no-window": ("mistral", {"sliding_window": None}),
    "qwen2-window-off": ("qwen2", WINDOW | {"use_sliding_window": False, "max_window_layers": 0}),
    "qwen2-late-window": ("qwen2", WINDOW | {"max_window_layers": 1}),
    "qwen3-layer-types": ("qwen3", WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}),
    "smollm3-windows": ("smollm3", WINDOW | {"no_rope_layers": [0, 1, 1, 0], "attention_bias": True}),
    "gemma3-rope-parameters": ("gemma3", GEMMA_ROPES),
    "qwen3-biases": ("qwen3", {"attention_bias": True}),
}

TEXT = (
    "A lighthouse keeper's day began before dawn. She trimmed the wick, wound the clockwork that turned the "
    "lens, and wrote the weather in the log: wind north-west, 14 knots, rain by noon."
)


def assert_exact(source, tokens, expected):
    error = relative_error(file_logits(ReferenceBackend(), source, tokens), expected)
    print(f"relative error {error:.1e}")
    assert error < 1e-4


def assert_close_on_cpu(source, tokens, expected, limit, quant="none"):
    with closing(CpuBackend(threads=2)) as backend:
        divergence = mean_kl(file_logits(backend, source, tokens, quant), expected)
    print(f"mean KL {divergence:.1e}")
    assert divergence < limit


@pytest.fixture(scope="module", params=VARIANTS)
def variant(request, tmp_path_factory):
    family, config = VARIANTS[request.param]
    folder = tiny_folder(family, tmp_path_factory.mktemp("tiny"), **config)
    return folder, transformers_logits(folder, TOKENS)


@pytest.fixture(scope="module", params=CONVERTED)
def converted(request, tmp_path_factory):
    # The converter drops Mistral's window, so that file is the same model without one.
    config = {"sliding_window": None} if request.param == "mistral" else {}
    folder = CONVERTED[request.param].folder(tmp_path_factory.mktemp("tiny"), **config)
    return converted_path(request.param), transformers_logits(folder, TOKENS)


@pytest.fixture(scope="module")
def smollm():
    from tokenizers import Tokenizer

    try:
        folder = open_checkpoint("HuggingFaceTB/SmolLM2-135M-Instruct").path
    except ModelError as error:
        if "not a local path or a cached model" not in str(error):
            raise
        pytest.skip(f"needs the hub: {error}")
    tokens = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(TEXT).ids
    return folder, tokens, transformers_logits(folder, tokens)


def peer_gguf(kind):
    path = Path(os.environ.get("FORERUN_PEER", ""), "models", f"135M-{kind}.gguf").expanduser()
    if "FORERUN_PEER" not in os.environ or not path.exists():
        pytest.skip(f"needs FORERUN_PEER to name a folder with models/{path.name}")
    return path


def test_reference_from_safetensors(variant):
    folder, expected = variant
    assert_exact(folder, TOKENS, expected)


def test_reference_from_a_converted_gguf(converted):
    path, expected = converted
    assert_exact(path, TOKENS, expected)


def test_reference_from_a_folder_that_transformers_saved(tmp_path):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(tiny_folder("llama3", tmp_path / "old"), dtype="bfloat16")
    model.save_pretrained(tmp_path / "new", max_shard_size="200KB")
    assert len(list((tmp_path / "new").glob("*.safetensors"))) > 1
    assert_exact(tmp_path / "new", TOKENS, transformers_logits(tmp_path / "old", TOKENS))


def test_reference_on_smollm2_from_safetensors(smollm):
    assert_exact(*smollm)


def test_reference_on_smollm2_from_a_converted_gguf(smollm):
    assert_exact(peer_gguf("F16"), *smollm[1:])


@pytest.mark.parametrize(("quant", "low", "high"), [("q8_0", 1e-4, 3e-3), ("q4_0", 1e-2, 0.4)])
def test_rounding_costs_what_its_bits_suggest(tmp_path, quant, low, high):
    folder = tiny_folder("llama3", tmp_path)
    exact, rounded = (file_logits(ReferenceBackend(), folder, TOKENS, each) for each in ("none", quant))
    assert low < mean_kl(rounded, exact) < high


@pytest.mark.parametrize(("quant", "limit"), [("none", 1e-5), ("q8_0", 5e-3)])
def test_cpu_from_safetensors(variant, quant, limit):
    folder, expected = variant
    assert_close_on_cpu(folder, TOKENS, expected, limit, quant)


def test_cpu_from_a_converted_gguf(converted):
    path, expected = converted
    assert_close_on_cpu(path, TOKENS, expected, 1e-5)


@pytest.mark.parametrize(("quant", "limit"), [("none", 1e-5), ("q8_0", 1e-2)])
def test_cpu_on_smollm2_from_safetensors(smollm, quant, limit):
    assert_close_on_cpu(*smollm, limit, quant)


@pytest.mark.parametrize(("kind", "limit"), [("F16", 1e-5), ("Q8_0", 1e-2), ("Q4_K_M", 0.12)])
def test_cpu_on_smollm2_from_a_converted_gguf(smollm, kind, limit):
    assert_close_on_cpu(peer_gguf(kind), *smollm[1:], limit)
