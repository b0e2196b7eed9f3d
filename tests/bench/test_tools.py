"""The tools that write models with random weights, and that measure a GPU on them."""

import json
import sys

import numpy as np
import pytest

from forerun.bench.sizes import loaded_size
from forerun.drafters.dspark.files import read_dspark
from forerun.models.source import Source
from forerun.weights import quant
from forerun.weights.source import open_checkpoint
from tools import synthetic_gguf
from tools.gpu_figures import __main__ as gpu_figures
from tools.gpu_figures.profile import Kernel, added_micros

NARROW = synthetic_gguf.SHAPES["v4-narrow"]._replace(layers=4, experts=64, vocabulary=512)


@pytest.fixture(scope="module")
def narrow(tmp_path_factory):
    synthetic_gguf.write(NARROW, path := tmp_path_factory.mktemp("synthetic") / "narrow.gguf")
    return path


@pytest.mark.parametrize("kind", ["F16", "Q8_0", "Q4_0", "Q2_K", "Q4_K", "Q6_K", "IQ2_XXS"])
def test_random_weights_have_the_spread_that_was_asked_for_and_no_mean(kind):
    blocks = synthetic_gguf.random_blocks(kind, 0.02)
    values = quant.dequantize(kind, blocks[: (1 << 19) // quant.TYPES[kind].block])
    assert values.std() == pytest.approx(0.02, rel=0.2) and abs(values.mean()) < 0.0002


def test_v4_flash_has_the_size_of_ds4s_file(bench, tmp_path):
    contents = synthetic_gguf.contents_of(synthetic_gguf.SHAPES["v4-flash"])
    offsets, size = synthetic_gguf.write_header(contents, path := tmp_path / "header")
    assert (len(offsets), round(size / 2**30, 2)) == (1328, 80.76)
    (found,) = bench("roofline", "-m", path, "--bandwidth", 1000, "--json")
    assert [round(found[key] / 1e9, 1) for key in ("bytes", "dense_bytes", "experts_bytes")] == [
        9.6,
        7.7,
        1.8,
    ]


def test_the_support_file_fits_its_model(narrow, tmp_path):
    synthetic_gguf.write(NARROW, path := tmp_path / "support.gguf", drafter=True)
    config = read_dspark(open_checkpoint(path), Source(str(narrow)).architecture).config
    assert (config.block, config.confident) == (5, True)


def test_the_scheduler_counts_the_bytes_that_the_benchmarks_do(folder, hybrid):
    for source in Source(str(folder)), Source(str(hybrid)):
        assert source.architecture.bytes_read() == loaded_size(source).traffic(1).weights


def test_overlapping_kernels_add_up_to_the_step():
    replay = [(0, 10, "a"), (8, 7, "b"), (9, 2, "c"), (20, 5, "d")]
    kernels = [Kernel(at + start, length, name) for at in (0, 100, 200) for start, length, name in replay]
    assert added_micros(kernels, 4, 2).tolist() == [10, 5, 0, 10]
    with pytest.raises(ValueError, match="not replays"):
        added_micros(kernels, 3, 2)


def test_a_part_that_fails_stops_no_other(narrow, tmp_path, monkeypatch):
    flags = "--v4", narrow, "--llama-bench", narrow, "--json", (saved := tmp_path / "figures.jsonl")
    sizes = "--rounds", 1, "--longest", 64, "--prompt", 8
    monkeypatch.setattr(sys, "argv", [*map(str, ("", *flags, *sizes, "--only", "v4.peer,v4.decode,v4.rows"))])
    monkeypatch.setenv("FORERUN_BACKEND", "cpu")
    monkeypatch.setenv("FORERUN_THREADS", "1")
    with pytest.raises(SystemExit, match=r"failed: v4\.peer$"):  # a model is not a program
        gpu_figures.main()
    found = {line.get("name"): line for line in map(json.loads, saved.read_text().splitlines())}
    assert found["decode"]["value"] > 0 and not any("WARNING" in str(name) for name in found)
    at_random = 64 * (1 - (1 - 6 / 64) ** 5)
    assert np.abs(np.subtract(found["experts of those 5 rows"]["data"], at_random)).max() < 5
