"""The prefix cache on disk. Each `reply` is a new start."""

import errno
import os
import random
from dataclasses import replace

import pytest
from safetensors.numpy import load_file, save_file

import forerun
from forerun.cache import files
from forerun.weights.disk import WeightFile
from tests.support.hybrid import hybrid_folder
from tests.support.system import WINDOWS, is_private
from tests.support.tiny import tiny_folder

PROMPT = random.Random(0).choices(range(3, 250), k=5 * 64 + 10)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_folder("qwen2", tmp_path_factory.mktemp("archive") / "tiny")


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def reply(folder, cache):
    def start(prompt=PROMPT, model=folder, **settings):
        with forerun.load(model, threads=1, **{"kv_disk_dir": cache, **settings}) as llm:
            done = llm.generate(prompt, max_tokens=8, seed=1, logprobs=0, ignore_eos=True)
        assert done.stats.prefill_tokens == len(prompt) - done.stats.cached_tokens
        return done.stats.cached_tokens, done.logprobs

    return start


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_a_restart_skips_the_prefill_and_changes_no_bit(reply, cache, backend):
    _, cold = reply(backend=backend)
    assert reply(backend=backend) == (320, cold)
    assert reply(PROMPT[:128], backend=backend)[0] == 64  # the last token must be fed
    assert reply([*PROMPT[:130], 1, *PROMPT[131:]], backend=backend)[0] == 128
    if os.name == "posix":
        assert {*map(is_private, cache.iterdir())} == {True}
        assert WINDOWS or cache.stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize(
    "damage",
    [
        lambda data, other: data[: len(data) // 2],
        lambda data, other: b"",
        lambda data, other: data + b"x",
        lambda data, other: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:],
        lambda data, other: data.replace(b"page 1", b"page 2", 1),
        lambda data, other: other,
    ],
    ids=["cut", "empty", "longer", "flipped", "version", "swapped"],
)
def test_a_damaged_file_is_not_used_and_is_written_again(reply, cache, damage):
    _, cold = reply()
    first, _, third, *_ = sorted(cache.iterdir(), key=lambda path: -path.stat().st_mtime_ns)
    third.write_bytes(damage(third.read_bytes(), first.read_bytes()))
    assert reply() == (128, cold)
    assert reply() == (320, cold)


def test_pages_of_other_weights_or_arithmetic_are_not_used(reply, tmp_path):
    reply()
    assert reply(quant="q4_0")[0] == reply(backend="reference")[0] == 0
    assert reply(model=tiny_folder("qwen2", tmp_path / "other", seed=1))[0] == 0
    assert reply()[0] == 320


@pytest.mark.parametrize("inode_time", ["moves", "is fixed"])
def test_pages_of_other_weights_with_the_same_path_size_and_time(reply, tmp_path, monkeypatch, inode_time):
    """The probe's page is the same: only the rows of tokens that it does not feed differ."""
    if inode_time == "is fixed":
        at = WeightFile.at
        monkeypatch.setattr(WeightFile, "at", lambda path: replace(at(path), changed=0))
    model = tiny_folder("qwen2", tmp_path / "replaced")
    file = model / "model.safetensors"
    tensors = load_file(file)

    def start():
        save_file(tensors, file)
        os.utime(file, (1, 1))
        return reply(model=model)

    _, old = start()
    assert reply(model=model) == (320, old)
    tensors["model.embed_tokens.weight"][64:] *= -1
    assert start() == reply(model=model, kv_disk_dir=None) != (0, old)


def test_the_budget_keeps_the_starts_of_the_latest_prompts_and_touches_nothing_else(reply, cache):
    cache.mkdir()
    (cache / "notes.kv").write_bytes(b"x" * (2 << 20))
    (cache / f".{'0' * 40}.kv.1234abcd.part").write_bytes(b"left by a killed process")
    long, other = PROMPT * 12, PROMPT[::-1]
    reply(long, kv_disk_space_mb=1)
    pages = [path for path in cache.iterdir() if path.name != "notes.kv"]
    size = pages[0].stat().st_size
    assert len(pages) == (1 << 20) // size < len(long) // 64
    reply(other, kv_disk_space_mb=1)
    assert sum(path.stat().st_size for path in cache.iterdir()) == (2 << 20) + len(pages) * size
    assert reply(other, kv_disk_space_mb=1)[0] == 320
    assert reply(long, kv_disk_space_mb=1)[0] == (len(pages) - 5) * 64


def test_a_full_disk_gives_one_warning(reply, cache, monkeypatch):
    def full(path):
        path.touch()
        raise OSError(errno.ENOSPC, "No space left on device")

    warnings = []
    monkeypatch.setattr(files.checksummed, "owner_only", full)
    monkeypatch.setattr(files._log, "warning", lambda *arguments: warnings.append(arguments))
    assert reply() == reply(kv_disk_dir=None)
    assert (len(warnings), list(cache.iterdir())) == (1, [])


def test_a_file_is_no_folder(reply, cache):
    cache.touch()
    with pytest.raises(forerun.SettingsError, match="for the prefix cache"):
        reply()


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("system", [40, 128])
def test_a_recurrent_model_resumes_from_its_snapshots(reply, cache, tmp_path, backend, system):
    model = {"model": hybrid_folder(tmp_path / "hybrid", mtp=True), "backend": backend}
    end = 2  # closes a turn
    opening = [*PROMPT[: system - 1], end]
    first = [*opening, *PROMPT[system:199], end, 5, 6]
    second, other = [*first[:200], 7, 8, end, 9, 9, end, 5, 6], [*opening, 9, 9, 9, end, 5, 6]

    def check(prompt, cached):
        assert reply(prompt, **model) == (cached, reply(prompt, **model, kv_disk_dir=None)[1])

    check(first, 0)
    check(second, 200)
    check(other, system)
    next(cache.glob("*-206.kv")).write_bytes(b"damaged")
    check(second, 200)
    for page in cache.glob("?" * 40 + ".kv"):
        page.unlink()
    check(second, system if system < 64 else 0)
