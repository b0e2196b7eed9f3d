"""The default number of threads, and the choice of a path, on made-up machines."""

import struct
import sys

import pytest

from forerun.backends.cpu import cores, isa, topology
from forerun.backends.cpu.topology import Cores


def linux(root, threads_by_core, atoms="", capacities=()):
    """Writes the files that describe such a machine, and returns its logical CPUs."""
    files, cpus = {"cpu_atom/cpus": atoms} if atoms else {}, 0
    for threads in threads_by_core:
        siblings = range(cpus, cpus := cpus + threads)
        listed = ",".join(map(str, siblings))
        files |= {f"system/cpu/cpu{cpu}/topology/thread_siblings_list": listed for cpu in siblings}
    files |= {f"system/cpu/cpu{cpu}/cpu_capacity": capacity for cpu, capacity in enumerate(capacities)}
    for name, text in files.items():
        (root / "sys/devices" / name).parent.mkdir(parents=True, exist_ok=True)
        (root / "sys/devices" / name).write_text(f"{text}\n")
    return set(range(cpus))


@pytest.mark.parametrize(
    ("machine", "expected"),
    [
        pytest.param(([2] * 6,), Cores(6), id="two threads a core"),
        pytest.param(([2] * 8 + [1] * 16, "16-31"), Cores(8, 16), id="Intel hybrid"),
        pytest.param(([1] * 8, "2-5,7"), Cores(3, 5), id="Intel hybrid, interleaved"),
        pytest.param(([1] * 4, "0-3"), Cores(0, 4), id="only Atoms"),
        pytest.param(([1] * 8, "", [414] * 4 + [1024] * 4), Cores(4, 4), id="big and little"),
        pytest.param(([1] * 8, "", [280] * 3 + [855] * 4 + [1024]), Cores(5, 3), id="three sizes"),
    ],
)
def test_linux(tmp_path, machine, expected):
    assert topology.on_linux(linux(tmp_path, *machine), tmp_path) == expected


def test_linux_counts_only_the_allowed_cores(tmp_path):
    linux(tmp_path, [2] * 8 + [1] * 16, "16-31")
    assert topology.on_linux({0, 1, 2, 20, 21, 22}, tmp_path) == Cores(2, 3)


def test_linux_without_its_files_counts_every_cpu(tmp_path):
    assert topology.on_linux(range(12), tmp_path) == Cores(12)


@pytest.mark.parametrize(
    ("total", "levels", "expected"),
    [
        (6, {}, Cores(6)),
        (12, {"Performance": 8, "Efficiency": 4}, Cores(8, 4)),
        (18, {"Super": 6, "Performance": 12}, Cores(18)),
    ],
)
def test_macos(total, levels, expected):
    numbers = {"hw.physicalcpu": total} | ({"hw.nperflevels": len(levels)} if levels else {})
    numbers |= {f"hw.perflevel{i}.physicalcpu": count for i, count in enumerate(levels.values())}
    values = {name: number.to_bytes(4, sys.byteorder) for name, number in numbers.items()}
    values |= {f"hw.perflevel{i}.name": name.encode() + b"\0" for i, name in enumerate(levels)}
    assert topology.on_macos(lambda name: values.get(name, b"")) == expected


@pytest.mark.parametrize(
    ("classes", "expected"),
    [([0] * 8, Cores(8)), ([1] * 6 + [0] * 8, Cores(6, 8)), ([0, 2, 2, 1, 1], Cores(2, 3)), ([], Cores(0))],
)
def test_windows(classes, expected):
    records = b"".join(struct.pack("<IIBB38x", 0, 48, 1, each) for each in classes)
    assert topology.on_windows(records) == expected


@pytest.mark.parametrize(
    ("found", "cpus", "threads"),
    [
        (Cores(8, 16), 32, 8),
        (Cores(4, 4), 8, 4),
        (Cores(2, 8), 12, 10),
        (Cores(0, 8), 8, 8),
        (Cores(2), 4, 4),
        (Cores(16), 3, 3),
    ],
)
def test_efficiency_cores_and_siblings_work_only_beside_very_few(tmp_path, monkeypatch, found, cpus, threads):
    monkeypatch.setattr(cores, "_allowed", lambda: set(range(cpus)))
    monkeypatch.setattr(topology, "physical_cores", lambda *_: found)
    assert cores.default_threads(tmp_path) == threads


AVX2 = {"avx2", "fma", "f16c"}
AVX512 = AVX2 | {"avx512f", "avx512bw", "avx512dq", "avx512vl"}


@pytest.mark.parametrize(
    ("features", "name"),
    [
        (AVX512 | {"avx512vnni", "avxvnni"}, "avx512-vnni"),
        (AVX512, "avx2"),
        (AVX2 | {"avxvnni"}, "avx-vnni"),
        (AVX2, "avx2"),
        ({"neon", "dotprod", "i8mm"}, "arm-i8mm"),
        ({"neon", "dotprod"}, "arm-dot"),
        ({"neon"}, "portable"),
    ],
)
def test_the_fastest_path_is_chosen(monkeypatch, features, name):
    monkeypatch.delenv("FORERUN_CPU_PATH", raising=False)
    monkeypatch.setattr(isa, "_host_features", lambda: features)
    assert isa.choose().name == name


@pytest.mark.parametrize(("permitted", "name"), [(True, "amx"), (False, "avx512-vnni")])
def test_amx_needs_the_systems_permission(monkeypatch, permitted, name):
    monkeypatch.delenv("FORERUN_CPU_PATH", raising=False)
    monkeypatch.setattr(isa, "_host_features", lambda: AVX512 | {"avx512vnni", "amx-tile", "amx-int8"})
    monkeypatch.setattr(isa, "_amx_permitted", lambda: permitted)
    assert isa.choose().name == name
