"""The CPU's cache of repacked weights."""

import os
import shutil
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from forerun.backends.cpu import CpuBackend, weights
from forerun.backends.cpu.weights import PackedMatrix
from forerun.models import read_architecture
from forerun.weights import model_cache, packs
from forerun.weights.disk import WeightFile
from forerun.weights.source import open_checkpoint
from forerun.weights.stored import FileVersion
from tests.support.converted import converted_path
from tests.support.files import write_gguf
from tests.support.logits import model_logits
from tests.support.system import WINDOWS


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(model_cache, "cache_folder", lambda: tmp_path / "cache")
    return tmp_path / "cache"


def write(path, seed):
    random = np.random.default_rng(seed)
    return write_gguf(path, {name: random.standard_normal((512, 512), np.float32) for name in "abc"})


@pytest.fixture
def model(tmp_path):
    return write(tmp_path / "m.gguf", 0)


def load(*wanted):
    """The repacked bytes of each path's named tensors, once the cache has been written."""
    tensors = [open_checkpoint(path).tensors[name] for path, names in wanted for name in names]
    slabs = [slab for tensor in tensors for slab in PackedMatrix([tensor], 2).slabs]
    weights.load(slabs, 2, None)
    for tensor in tensors:
        packs.Packs(FileVersion.of(tensor.origin)).wait()
    return [slab.buffer.bytes.tobytes() for slab in slabs]


def test_one_copy_whatever_is_loaded_beside_it_and_a_warm_start_reads_nothing(
    model, cache, tmp_path, monkeypatch
):
    plain = load((model, "ab"))
    assert load((write(tmp_path / "drafter.gguf", 1), "a"), (model, "bca"))[1::2] == plain[::-1]
    assert sum(path.stat().st_size for path in cache.rglob("*.packed")) == pytest.approx(
        4 * len(plain[0]), rel=0.01
    )
    monkeypatch.setattr(weights, "_Repacker", None)
    monkeypatch.setattr(packs, "_checksum", None)
    assert load((model, "ab")) == plain


DAMAGE = {
    "emptied": lambda data: b"",
    "cut": lambda data: data[:-9],
    "flipped": lambda data: data[:100] + bytes([data[100] ^ 4]) + data[101:],
}


@pytest.mark.parametrize("suffix", ["packed", "index"])
@pytest.mark.parametrize("damage", DAMAGE)
def test_damaged_weights_are_repacked_and_whole_ones_are_not(model, cache, monkeypatch, damage, suffix):
    expected = load((model, "a"))
    [file] = cache.rglob(f"*.{suffix}")
    status = file.stat()
    file.write_bytes(DAMAGE[damage](file.read_bytes()))
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert load((model, "a")) == expected
    monkeypatch.setattr(weights, "_Repacker", None)
    assert load((model, "a")) == expected


def test_damage_that_changes_no_time_is_noticed_in_the_end(model, cache, monkeypatch, caplog):
    monkeypatch.setattr(packs, "_stamp", lambda _: "unchanged")
    expected = load((model, "a"))
    [file] = cache.rglob("*.packed")
    file.write_bytes(DAMAGE["flipped"](file.read_bytes()))
    monkeypatch.setattr(packs, "TRUSTED_SECONDS", 0)
    assert load((model, "a")) == expected
    assert "is damaged" in caplog.text


@pytest.mark.parametrize("inode_time", ["moves", "is fixed"])
def test_other_weights_of_the_same_path_size_and_time(model, cache, monkeypatch, inode_time):
    if inode_time == "is fixed":
        at = WeightFile.at
        monkeypatch.setattr(WeightFile, "at", lambda path: replace(at(path), changed=0))
    os.utime(model, (1, 1))
    before = load((model, "abc"))
    data = bytearray(model.read_bytes())
    changed = 1 if inode_time == "moves" else len(data) // 100
    data[-changed:] = bytes(changed)
    model.write_bytes(data)
    os.utime(model, (1, 1))
    after = load((model, "abc"))
    assert (after[:2] == before[:2], after[2] == before[2]) == (True, False)
    assert len([*cache.rglob("*.packed")]) == 1


@pytest.mark.parametrize("fits", [True, False])
@pytest.mark.parametrize("cause", ["is free", "already exists" if WINDOWS else "Not a directory"])
def test_a_cache_that_cannot_be_written_costs_time_and_a_notice(
    model, cache, monkeypatch, caplog, cause, fits
):
    expected = load((model, "a"))
    shutil.rmtree(cache)
    monkeypatch.setattr(weights, "available_memory", lambda: fits << 40)
    if cause == "is free":
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    else:
        cache.touch()
    assert load((model, "a")) == expected
    [notice] = caplog.messages
    assert cause in notice


def test_weights_larger_than_memory_go_by_way_of_the_cache(model, cache, monkeypatch):
    expected, sizes, allocate = load((model, "abc")), [], weights.allocate
    shutil.rmtree(cache)
    monkeypatch.setattr(weights, "available_memory", lambda: 0)
    monkeypatch.setattr(weights, "allocate", lambda size: sizes.append(size) or allocate(size))
    assert load((model, "abc")) == expected
    assert sizes == [len(each) for each in expected]


def test_unfinished_unused_and_orphaned_files_go(model, cache, tmp_path):
    gone = write(tmp_path / "gone.gguf", 1)
    load((model, "a"), (gone, "a"))
    gone.unlink()
    (model_cache.ModelCache(model).folder / ".a.packed.7fffffff00000000.part").touch()
    (cache / "weights" / "earlier.packed").touch()
    for path in cache.rglob("*"):
        os.utime(path, (1, 1))
    load((model, "b"))
    assert sorted(path.suffix or path.name for path in cache.rglob("*") if path.is_file()) == [
        ".index",
        ".packed",
        "source",
        "used",
    ]


def test_a_loaded_model_outlives_its_files(tmp_path, cache):
    path, found = shutil.copy(converted_path("qwen3"), tmp_path / "m.gguf"), []
    for start in "cold", "warm":
        with closing(CpuBackend(1)) as backend:
            network = read_architecture(open_checkpoint(path)).build(backend, 8)
            backend.load()
            if start == "warm":
                path.unlink()
                shutil.rmtree(cache, ignore_errors=os.name == "nt")
            found.append(model_logits(backend, network, [1, 2, 3]))
    np.testing.assert_array_equal(*found)
