"""What only the CPU backend has: threads, instruction sets and caches."""

import subprocess
import sys
import threading
import time
from contextlib import closing

import numpy as np
import pytest

from forerun.backends.cpu import CpuBackend, cores, isa
from forerun.contracts.errors import BackendError
from forerun.util import checksummed
from tests.support.logits import model_logits
from tests.support.ops import assert_same_bits
from tests.support.tiny import tiny_model

TOKENS = np.random.RandomState(0).randint(0, 288, 300).tolist()


def logits(threads=2, path=None, chunk=32, quant="q8_0", family="qwen3"):
    with closing(CpuBackend(threads, path)) as backend:
        return model_logits(backend, tiny_model(backend, family, quant=quant), TOKENS, chunk)


@pytest.mark.parametrize("quant", ["none", "q8_0", "q4_0"])
def test_logits_have_the_same_bits_at_any_thread_count_and_chunk(monkeypatch, quant):
    monkeypatch.setattr(cores, "thread_limit", lambda: 8)
    expected = logits(1, chunk=1, quant=quant)
    for threads, chunk in (2, 7), (3, 16), (5, 300):
        assert_same_bits(logits(threads, chunk=chunk, quant=quant), expected)


def test_paths_with_fused_multiply_add_agree_to_the_bit():
    first, *others = [logits(path=path.name) for path in isa.supported() if not path.portable] or [None]
    if not others:
        pytest.skip("this CPU has just one such path")
    for other in others:
        assert_same_bits(other, first)


def test_a_path_that_the_cpu_lacks_is_refused():
    with pytest.raises(BackendError, match=r"'vax'.*portable"):
        CpuBackend(path="vax")


def write_tree(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


V1 = {"proc/self/cgroup": "4:memory:/\n3:cpu,cpuacct:/job\n"}
V2 = {"proc/self/cgroup": "0::/outer/inner\n"}


@pytest.mark.parametrize(
    ("files", "limit"),
    [
        ({}, 12),
        (V2 | {"sys/fs/cgroup/outer/inner/cpu.max": "max 100000\n"}, 12),
        (V2 | {"sys/fs/cgroup/outer/inner/cpu.max": "350000 100000\n"}, 3),
        (V2 | {"sys/fs/cgroup/outer/inner/cpu.max": "50000 100000\n"}, 1),
        (V2 | {"sys/fs/cgroup/outer/inner/cpu.max": "9900000 100000\n"}, 12),
        (V2 | {"sys/fs/cgroup/outer/cpu.max": "2 1", "sys/fs/cgroup/outer/inner/cpu.max": "4 1"}, 2),
        (V2 | {"sys/fs/cgroup/cpu.max": "500000 100000\n"}, 5),
        (V1 | {"sys/fs/cgroup/cpu/cpu.cfs_quota_us": "-1", "sys/fs/cgroup/cpu/cpu.cfs_period_us": "9"}, 12),
        (V1 | {"sys/fs/cgroup/cpu/cpu.cfs_quota_us": "40", "sys/fs/cgroup/cpu/cpu.cfs_period_us": "9"}, 4),
    ],
)
def test_threads_respect_affinity_and_quota(tmp_path, monkeypatch, files, limit):
    monkeypatch.setattr(cores, "_allowed", lambda: set(range(12)))
    write_tree(tmp_path, files)
    assert cores.thread_limit(tmp_path) == limit


def test_the_default_is_a_thread_for_each_physical_core(tmp_path, monkeypatch):
    monkeypatch.setattr(cores, "_allowed", lambda: set(range(12)))
    name = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    write_tree(tmp_path, {name.format(cpu): f"{cpu % 6},{cpu % 6 + 6}\n" for cpu in range(12)})
    assert cores.default_threads(tmp_path) == 6


def test_more_threads_than_the_process_may_use_are_not_started():
    assert CpuBackend(10_000).threads == cores.thread_limit()


def test_idle_workers_block_and_closing_ends_them(monkeypatch):
    monkeypatch.setattr(cores, "thread_limit", lambda: 8)
    before = set(threading.enumerate())
    with closing(CpuBackend(3)) as backend:
        model_logits(backend, tiny_model(backend), TOKENS[:5])
        workers = set(threading.enumerate()) - before
        assert len(workers) == 2
        for _ in range(3000):
            if all(sys._current_frames()[worker.ident].f_code.co_name == "wait" for worker in workers):
                break
            time.sleep(0.01)
        else:
            pytest.fail("the workers are still spinning")
    assert not any(worker.is_alive() for worker in workers)


def test_a_file_under_anothers_name_is_not_believed(tmp_path):
    checksummed.write(tmp_path / "a", b"data")
    assert checksummed.read(tmp_path / "a", 4) == b"data"
    assert checksummed.read(tmp_path / "a", 3) is None
    assert checksummed.read((tmp_path / "a").rename(tmp_path / "b"), 4) is None


def test_a_warm_start_does_not_import_numba(pytestconfig):
    logits()
    script = "import sys, tests.backends.test_cpu as t; t.logits(); sys.exit('numba' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], cwd=pytestconfig.rootpath).returncode == 0
