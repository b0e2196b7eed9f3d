import json
import os
import struct
import subprocess
import sys

import numpy as np
import pytest

from forerun.contracts.errors import SettingsError
from forerun.models import vet_config
from forerun.weights.source import open_checkpoint
from tests.support.converted import converted_path
from tests.support.files import refused, shard_folder
from tests.support.system import home_at
from tests.support.tiny import tiny_config, tiny_folder, tiny_weights

WEIGHTS = tiny_weights(tiny_config("llama"))


@pytest.fixture
def folder(tmp_path):
    return tiny_folder("llama", tmp_path / "tiny")


def assert_holds(checkpoint, weights):
    assert checkpoint.tensors.keys() == weights.keys()
    for name, values in weights.items():
        np.testing.assert_array_equal(checkpoint.tensors[name].floats(), values, strict=True)


@pytest.mark.parametrize(("kind", "dtype"), [("F32", "float32"), ("F16", "float16"), ("BF16", "bfloat16")])
def test_values_are_what_torch_saved(folder, kind, dtype):
    import torch
    from safetensors.torch import save_file

    saved = {name: torch.from_numpy(values).to(getattr(torch, dtype)) for name, values in WEIGHTS.items()}
    save_file(saved, folder / "model.safetensors")
    checkpoint = open_checkpoint(folder)
    assert (checkpoint.name, checkpoint.path, checkpoint.format) == ("tiny", folder, "safetensors")
    assert {tensor.kind for tensor in checkpoint.tensors.values()} == {kind}
    assert_holds(checkpoint, {name: tensor.float().numpy() for name, tensor in saved.items()})


def test_a_path_may_hold_any_characters(tmp_path, monkeypatch):
    for variable in home_at(tmp_path).items():
        monkeypatch.setenv(*variable)
    name = "模型\u3000[v1]:final"
    assert_holds(open_checkpoint(f"~/{tiny_folder('llama', tmp_path / name).name}"), WEIGHTS)


def test_shards_are_joined_and_stray_files_ignored(folder):
    (folder / "consolidated.safetensors").write_text("not this one")
    assert_holds(open_checkpoint(shard_folder(folder)), WEIGHTS)


@pytest.mark.parametrize(("asked", "quant"), [(None, "q8_0"), ("Q4_0", "q4_0"), ("none", None)])
def test_quant(folder, asked, quant):
    assert open_checkpoint(folder, quant=asked).quant == quant


def test_an_unknown_quant_lists_the_known(folder):
    with pytest.raises(SettingsError, match="q8_0, q4_0, none, not 'q3'"):
        open_checkpoint(folder, quant="q3")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_a_config_as_windows_saves_it(folder, encoding):
    text = json.dumps(tiny_config("llama"), indent=2).replace("\n", "\r\n") + "\r\n\r\n"
    (folder / "config.json").write_bytes(text.encode(encoding))
    assert open_checkpoint(folder).metadata == tiny_config("llama")


BAD_CONFIGS = {
    "empty": "",
    "not valid JSON": '{"a": 1,}',
    "not a JSON object": "[]",
    "a web page": "<html>",
    "nested more than 32": '{"a":' + "[" * 40 + "]" * 40 + "}",
    "levels deep": "[" * 200_000,
    "already quantized with 'hqq'": '{"quantization_config": {"quant_method": "hqq"}}',
    "already quantized are": '{"quantization": {"bits": 4}}',
}


@pytest.mark.parametrize("cause", BAD_CONFIGS)
def test_a_bad_config_is_named(folder, cause):
    (folder / "config.json").write_text(BAD_CONFIGS[cause])
    with refused(folder, cause):
        open_checkpoint(folder)


def test_a_huge_config_is_not_read(folder):
    os.truncate(folder / "config.json", 1 << 27)
    with refused("config.json", "limit"):
        open_checkpoint(folder)


def safetensors(**tensors):
    fields = ("dtype", "shape", "data_offsets")
    header = json.dumps({name: dict(zip(fields, each, strict=False)) for name, each in tensors.items()})
    return struct.pack("<Q", len(header)) + header.encode() + bytes(64)


BAD_WEIGHTS = [
    ("empty", b""),
    ("Git LFS pointer", b"version https://git-lfs.github.com/spec/v1\n"),
    ("not a safetensors file", b"\xff" * 64),
    ("truncated", struct.pack("<Q", 1000) + b"{}"),
    ("truncated", safetensors(w=("F32", [100], [0, 400]))),
    ("type 'F8_E5M2', which is not supported", safetensors(w=("F8_E5M2", [4], [0, 4]))),
    ("overlaps", safetensors(w=("F32", [4], [0, 16]), v=("F32", [4], [8, 24]))),
    ("damaged", safetensors(w=("F32", [4], [0, 12]))),
    ("damaged", safetensors(w=("F32", [-2, -2], [0, 16]))),
    ("damaged", safetensors(w=("F32", [4], [-16, 0]))),
    ("damaged", safetensors(w=("F32", [4.0], [0, 16]))),
    ("damaged", safetensors(w=("F32", [4]))),
]


@pytest.mark.parametrize(("cause", "data"), BAD_WEIGHTS, ids=[cause for cause, _ in BAD_WEIGHTS])
def test_bad_weights_are_named(folder, cause, data):
    (folder / "model.safetensors").write_bytes(data)
    with refused(folder / "model.safetensors", cause):
        open_checkpoint(folder)


@pytest.mark.parametrize("name", ["model-00002-of-00002.safetensors", "model.safetensors.index.json"])
def test_a_missing_shard_or_index_is_named(folder, name):
    (shard_folder(folder) / name).unlink()
    with refused(name, "missing"):
        open_checkpoint(folder)


@pytest.mark.parametrize("name", ["../x.safetensors", "/x", "..\\x", "C:x", "..", ".", "", "a\0", 3])
def test_an_index_stays_in_its_folder(folder, name):
    (folder / "model.safetensors").rename(folder.parent / "x.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"w": name}}))
    with refused("not a file name within the folder"):
        open_checkpoint(folder)


def test_pickles_are_never_loaded(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with refused("pickled", "pytorch_model.bin"):
        open_checkpoint(folder)


def test_vetting_comes_before_the_weights(folder):
    (folder / "config.json").write_text('{"model_type": "bert"}')
    (folder / "model.safetensors").write_bytes(safetensors(ids=("I64", [1], [0, 8])))
    with refused("'bert' is not supported"):
        open_checkpoint(folder, vet=vet_config)


def test_sources_that_are_no_model(folder, tmp_path):
    (tmp_path / "many").mkdir()
    for name in ("a.gguf", "b.gguf", "mmproj-a.gguf"):
        (tmp_path / "many" / name).touch()
    causes = {
        folder / "model.safetensors": "give the folder",
        tmp_path: "not a model folder",
        tmp_path / "many": "2 GGUF models",
        tmp_path / "absent": "no such file",
        "models/absent.gguf": "no such file",
        "./absent/model": "no such file",
        "~nobody-at-all/model": "no such file",
        "https://example.invalid/owner/repo": "only a URL of a model on huggingface.co",
        "": "not a model",
        "two\nlines": "no such file",
        "a\0b": "not a model",
        "x" * 300: "x" * 300,
        os.devnull: "not a regular file",
    }
    for source, cause in causes.items():
        with refused(cause):
            open_checkpoint(source)


def test_a_warm_start_imports_nothing_slow(tmp_path):
    home = tmp_path / "hub" / "models--owner--tiny"
    tiny_folder("qwen2", home / "snapshots" / "abc")
    (home / "refs").mkdir()
    (home / "refs" / "main").write_text("abc")
    script = """if True:
        import sys
        from forerun.backends.reference import ReferenceBackend
        from forerun.weights.source import open_checkpoint
        from forerun.models import read_architecture
        for source in sys.argv[1:]:
            read_architecture(open_checkpoint(source)).build(ReferenceBackend(), 64)
        print(*{"gguf", "huggingface_hub", "rich", "torch"} & sys.modules.keys(), end="")
    """
    command = [sys.executable, "-c", script, "owner/tiny", converted_path("llama3")]
    env = {**os.environ, "HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "1"}
    assert subprocess.run(command, env=env, capture_output=True, text=True, check=True).stdout == ""
