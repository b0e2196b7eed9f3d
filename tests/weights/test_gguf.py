import os
import shutil
import struct
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import gguf
import numpy as np
import pytest

from forerun.weights import gguf_header
from forerun.weights.quant import TYPES
from forerun.weights.source import open_checkpoint
from tests.support.converted import DATA, converted_path
from tests.support.files import refused, write_gguf

MATRIX = np.arange(6 * 32, dtype=np.float32).reshape(6, 32)


def string(text):
    return struct.pack("<Q", len(text)) + text


def key(name, kind, payload):
    return string(name) + struct.pack("<I", kind) + payload


def entry(name=b"w", shape=(8,), kind=0, offset=0):
    return string(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, kind, offset)


def header(keys=(), entries=(), version=3, counts=None):
    start = b"GGUF" + struct.pack("<IQQ", version, *(counts or (len(entries), len(keys))))
    return start + b"".join((*keys, *entries)) + bytes(512)


@pytest.fixture
def shards(tmp_path):
    return [shutil.copy(path, tmp_path / path.name) for path in sorted(DATA.glob("llama-fused-split-*"))]


@pytest.mark.parametrize("read_ahead", [256, 1 << 20])
def test_a_converted_file_reads_as_in_the_gguf_package(read_ahead, monkeypatch):
    monkeypatch.setattr(gguf_header, "_READ_AHEAD", read_ahead)
    path = converted_path("qwen2")
    checkpoint, reader = open_checkpoint(path, quant="q4_0"), gguf.GGUFReader(path)
    assert (checkpoint.name, checkpoint.path, checkpoint.format, checkpoint.quant) == (
        "qwen2",
        path,
        "gguf",
        None,
    )
    fields = {name: field.contents() for name, field in reader.fields.items() if not name.startswith("GGUF.")}
    assert checkpoint.metadata == fields
    assert list(checkpoint.tensors) == [tensor.name for tensor in reader.tensors]
    for expected in reader.tensors:
        tensor = checkpoint.tensors[expected.name]
        assert (tensor.kind, tensor.shape) == (expected.tensor_type.name, tuple(expected.shape[::-1]))
        assert tensor.read(0, tensor.rows).tobytes() == expected.data.tobytes()


def test_type_numbers_are_ggufs():
    assert {
        kind.value: kind.name for kind in gguf.GGMLQuantizationType
    }.items() <= gguf_header.TYPE_NAMES.items()


@pytest.mark.parametrize("alignment", [8, 32, 4096])
def test_rows_of_every_type_are_read_from_many_threads(tmp_path, alignment):
    random = np.random.default_rng(0)
    kinds = [kind for kind in TYPES if kind != "Q2_0"]  # which the gguf package cannot write
    data = {kind: random.integers(0, 256, (5, TYPES[kind].row_bytes(512)), np.uint8) for kind in kinds}
    tensors = {kind: (kind, rows) for kind, rows in data.items()}
    found = open_checkpoint(
        write_gguf(tmp_path / "m.gguf", tensors, {"general.alignment": alignment})
    ).tensors
    assert {kind: (tensor.kind, tensor.shape) for kind, tensor in found.items()} == {
        k: (k, (5, 512)) for k in kinds
    }
    with ThreadPoolExecutor(4) as pool:
        for kind, rows in zip(kinds, pool.map(lambda kind: found[kind].read(1, 4), kinds), strict=True):
            np.testing.assert_array_equal(rows, data[kind][1:4])
    with pytest.raises(IndexError):
        found["F32"].read(4, 6)


def test_every_kind_of_value_in_version_2(tmp_path):
    numbers = {0: ("B", 255), 1: ("b", -1), 2: ("H", 65535), 3: ("h", -2), 4: ("I", 2**32 - 1), 5: ("i", -3)}
    numbers |= {6: ("f", 0.5), 7: ("?", True), 10: ("Q", 2**64 - 1), 11: ("q", -4), 12: ("d", 0.1)}
    keys = [
        key(code.encode(), kind, struct.pack(f"<{code}", value)) for kind, (code, value) in numbers.items()
    ]
    keys.append(key(b"nested", 9, struct.pack("<IQ", 9, 2) + struct.pack("<IQB", 0, 1, 7) * 2))
    keys.append(key(b"broken", 8, string(b"a\xffb")))
    (tmp_path / "m").write_bytes(header(keys, version=2))
    expected = dict(numbers.values()) | {"nested": [[7], [7]], "broken": "a\ufffdb"}
    assert open_checkpoint(tmp_path / "m").metadata == expected


BAD = {
    "the file is empty": b"",
    "not a GGUF file": b"some notes\n",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n",
    "a web page": b"\xef\xbb\xbf\n<!DOCTYPE html><html></html>",
    "PyTorch archive": b"PK\x03\x04" + bytes(60),
    "old GGML format": b"tjgg" + bytes(60),
    "version 1 is not supported": header(version=1),
    "version 4 is not supported": header(version=4),
    "big-endian": header(version=3 << 24),
    "tensors; the limit": header(counts=(2**60, 0)),
    "metadata keys; the limit": header(counts=(0, 2**60)),
    "past the end": header([key(b"a", 9, struct.pack("<IQ", 12, 2**22))]),
    "array items; the limit": header([key(b"a", 9, struct.pack("<IQ", 8, 2**60))]),
    "bytes in a string; the limit": header([key(b"a", 8, struct.pack("<Q", 2**60))]),
    "nested arrays; the limit": header([key(b"a", 9, struct.pack("<IQ", 9, 1) * 5000)]),
    "unknown type 13": header([key(b"a", 13, b"")]),
    "key '\\x1b\\n' is listed twice": header([key(b"\x1b\n", 0, b"1")] * 2),
    "is 0, not a power of two": header([key(b"general.alignment", 4, struct.pack("<I", 0))]),
    "is 24, not a power of two": header([key(b"general.alignment", 4, struct.pack("<I", 24))]),
    "dimensions in a tensor": header(entries=[entry(shape=(1,) * 5)]),
    "cannot have shape [8, 0]": header(entries=[entry(shape=(0, 8))]),
    "Q8_0 cannot have shape [33]": header(entries=[entry(shape=(33,), kind=8)]),
    "type Q8_K, which is not supported": header(entries=[entry(shape=(256,), kind=15)]),
    "type number 140, which is not supported": header(entries=[entry(kind=140)]),
    "not aligned": header(entries=[entry(offset=4)]),
    "overlaps": header(entries=[entry(shape=(16,)), entry(b"v", offset=32)]),
    "tensor 'w' is listed twice": header(entries=[entry(), entry(offset=32)]),
    "truncated: its tensors need": header(entries=[entry(shape=(2**63, 2**63))]),
}


@pytest.mark.parametrize("cause", BAD)
def test_a_bad_file_is_named_with_its_cause_and_costs_little_memory(tmp_path, cause):
    path = tmp_path / "m.gguf"
    path.write_bytes(BAD[cause])
    tracemalloc.start()
    try:
        with refused(path, cause):
            open_checkpoint(path)
        assert tracemalloc.get_traced_memory()[1] < 4 << 20
    finally:
        tracemalloc.stop()


def test_the_header_has_a_limit(monkeypatch):
    monkeypatch.setattr(gguf_header, "_READ_AHEAD", 256)
    monkeypatch.setattr(gguf_header, "MAX_HEADER_BYTES", 1000)
    with refused("limit of 1,000 bytes"):
        open_checkpoint(converted_path("qwen2"))


@pytest.mark.parametrize("change", ["shrink", "rewrite", "delete"])
def test_a_file_that_changes_after_opening_gives_an_error(tmp_path, change):
    path = write_gguf(tmp_path / "m.gguf", {"w": MATRIX})
    os.utime(path, (1, 1))
    tensor = open_checkpoint(path).tensors["w"]
    if change == "shrink":
        os.truncate(path, path.stat().st_size - 100)
    elif change == "rewrite":
        write_gguf(path, {"w": -MATRIX})
    else:
        path.unlink()
    with refused(path, "No such file" if change == "delete" else "changed"):
        tensor.floats()


def test_origins_follow_the_file_and_not_the_way_to_it(tmp_path):
    def origins(path):
        return {tensor.origin for tensor in open_checkpoint(path).tensors.values()}

    path = write_gguf(tmp_path / "m.gguf", {"a": MATRIX, "b": MATRIX})
    (tmp_path / "link.gguf").symlink_to(path)
    before = origins(path)
    assert len(before) == 2
    assert origins(tmp_path / "link.gguf") == before
    os.utime(path, (1, 1))
    assert origins(path).isdisjoint(before)


def test_any_shard_or_their_folder_opens_the_set(shards):
    expected = [tensor.name for shard in shards for tensor in gguf.GGUFReader(shard).tensors]
    assert len(shards) == 4
    for source in (*shards, shards[0].parent):
        checkpoint = open_checkpoint(source)
        assert (checkpoint.name, checkpoint.path) == ("llama-fused-split", shards[0])
        assert checkpoint.metadata["general.architecture"] == "llama"
        assert list(checkpoint.tensors) == expected


def test_missing_shards_are_named(shards):
    shards[0].unlink()
    shards[2].unlink()
    with refused("missing", shards[0].name, shards[2].name):
        open_checkpoint(shards[1])


def test_a_shard_in_the_wrong_place_is_named(shards):
    shutil.copy(shards[1], shards[2])
    with refused(shards[2], "not shard 3"):
        open_checkpoint(shards[0])


def test_a_renamed_shard_is_explained(shards):
    with refused("one of 4 shards"):
        open_checkpoint(shards[0].rename(shards[0].with_name("model.gguf")))
