"""Whatever the bytes or values, a model either runs or gives a `ModelError` of one line."""

import json
import os
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from forerun.backends.reference import ReferenceBackend
from forerun.contracts.errors import ModelError
from forerun.models import read_architecture
from forerun.weights.source import open_checkpoint
from tests.support.converted import CONVERTED, converted_path
from tests.support.files import refused, write_gguf
from tests.support.logits import model_logits
from tests.support.tiny import FAMILIES, tiny_checkpoint, tiny_folder
from tools import fuzz_gguf

SMALL = {"hidden_size": 8, "intermediate_size": 2, "vocab_size": 4, "num_hidden_layers": 1}


@contextmanager
def runs_or_is_refused():
    try:
        yield
    except ModelError as error:
        assert str(error).isprintable()


def run(checkpoint):
    backend, architecture = ReferenceBackend(), read_architecture(checkpoint)
    model = architecture.build(backend, 2)
    backend.load()
    with np.errstate(all="ignore"):  # a moved offset makes noise of the weights
        logits = model_logits(backend, model, [0, 1])
    assert logits.shape == (2, architecture.vocab_size)
    return logits


def test_a_gguf_cut_at_any_byte(tmp_path):
    tensors = {"a": np.ones((2, 8), np.float32), "b": ("Q8_0", np.ones((16, 34), np.uint8))}
    path = write_gguf(tmp_path / "m.gguf", tensors, {"words": ["a", "bc"], "numbers": [1, 2], "x": 0.5})
    assert len(open_checkpoint(path).tensors) == 2
    for size in reversed(range(path.stat().st_size)):
        os.truncate(path, size)
        with refused(path, "truncated" if size >= 4 else ""):
            open_checkpoint(path)


def test_safetensors_cut_at_any_byte(tmp_path):
    path = tiny_folder("llama", tmp_path, **SMALL) / "model.safetensors"
    run(open_checkpoint(tmp_path))
    for size in reversed(range(path.stat().st_size)):
        os.truncate(path, size)
        with refused(path, "truncated" if size else "empty"):
            open_checkpoint(tmp_path)


def mutations(data, positions, replacements):
    def apply(edits):
        mutated = bytearray(data)
        for position, new in edits:
            mutated[position : position + len(new)] = new
        return bytes(mutated)

    return st.lists(st.tuples(st.sampled_from(positions), replacements), min_size=1, max_size=3).map(apply)


def test_mutated_gguf_headers(tmp_path):
    data, path = converted_path("llama3").read_bytes(), tmp_path / "m.gguf"
    tokens, tensors = data.index(b"tokenizer.ggml.tokens") + 80, data.index(b"rope_freqs.weight") - 8
    extremes = st.sampled_from([b"\0", b"\1", b"\x09", b"\xff" * 4, b"\xff" * 8, bytes(8), b"\0\0\xc0\x7f"])
    positions = [*range(tokens), *range(tensors, tensors + 1300)]

    @settings(max_examples=700)
    @given(mutations(data, positions, extremes | st.binary(min_size=1, max_size=2)))
    def check(mutated):
        path.write_bytes(mutated)
        with runs_or_is_refused():
            run(open_checkpoint(path))

    check()


def test_a_short_run_of_the_header_fuzzer(tmp_path):
    outcomes = fuzz_gguf.outcomes(fuzz_gguf.small_models(), 0, tmp_path / "case.gguf")
    assert {*islice(outcomes, 300)} == {"opened", "refused"}


@pytest.mark.parametrize("name", ["model.safetensors", "config.json"])
def test_mutated_json(tmp_path, name):
    path = tiny_folder("llama3", tmp_path, **SMALL) / name
    data = path.read_bytes()
    length = len(data) if name == "config.json" else 8 + int.from_bytes(data[:8], "little")
    characters = st.sampled_from([bytes([byte]) for byte in b'0129-.e ",:[]{}\\\0\xff'])

    @settings(max_examples=300)
    @given(mutations(data, range(length), characters))
    def check(mutated):
        path.write_bytes(mutated)
        with runs_or_is_refused():
            run(open_checkpoint(tmp_path))

    check()


ODD = [None, True, 0, -1, 1, 3, 0.5, 1e-300, 1e300, 2**64, 10**400, float("nan"), float("inf")]
ODD += ["", "yarn", "\x1b\n", [], [[]], [2, 2], {}, {"a": []}]


@pytest.mark.parametrize("family", FAMILIES)
def test_any_value_for_any_config_key(family):
    checkpoint = tiny_checkpoint(family, quant="none", use_sliding_window=True, **SMALL)
    yarn = {"rope_type": "yarn", "factor": 4, "mscale": 1, "mscale_all_dim": 2}
    rope = FAMILIES[family].get("rope_scaling", yarn)
    keys = [*checkpoint.metadata, "head_dim", "layer_types", "max_window_layers", "sliding_window"]
    keys += ["rope_scaling", "rope_parameters", "attention_bias", "mlp_bias", "num_experts"]
    rope_keys = [*rope, "rope_theta", "beta_fast", "beta_slow", "attention_factor", "truncate"]
    changes = [{key: value} for key in keys for value in ODD]
    changes += [{"rope_scaling": {**rope, key: value}} for key in rope_keys for value in ODD]
    for change in changes:
        with runs_or_is_refused():
            logits = run(replace(checkpoint, metadata={**checkpoint.metadata, **change}))
            assert np.isfinite(logits).all(), json.dumps(change)


@pytest.mark.parametrize("name", CONVERTED)
def test_any_value_for_any_gguf_key(name):
    checkpoint = open_checkpoint(converted_path(name))
    prefixes = (checkpoint.metadata["general.architecture"], "general.architecture", "general.type")
    for key in [key for key in checkpoint.metadata if key.startswith(prefixes)]:
        for value in ODD:
            with runs_or_is_refused():
                logits = run(replace(checkpoint, metadata={**checkpoint.metadata, key: value}))
                assert np.isfinite(logits).all(), (key, value)
