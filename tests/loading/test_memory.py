from types import SimpleNamespace

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from forerun import CapacityError
from forerun.loading.memory import MemoryNeeds, choose_context, largest_context
from forerun.util.memory import available_memory

MIB = 1 << 20


def needs(context):
    return MemoryNeeds(weights=1000 * MIB, key_values=context * MIB, drafter=0, scratch=24 * MIB)


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 9000),
        ({"cgroup": "0::/a", "a/memory.max": "max", "a/memory.current": "5"}, 9000),
        ({"cgroup": "0::/a", "a/memory.max": "20000", "a/memory.current": "5"}, 9000),
        (
            {
                "cgroup": "0::/a/b",
                "a/b/memory.max": "8000",
                "a/b/memory.current": "100",
                "a/memory.max": "5000",
                "a/memory.current": "3000",
                "a/memory.stat": "anon 2000\nactive_file 400\ninactive_file 600",
            },
            3000,
        ),
        (
            {
                "cgroup": "3:cpu:/x\n4:memory:/docker/unseen\n0::/",
                "memory/memory.limit_in_bytes": "4000",
                "memory/memory.usage_in_bytes": "1500",
                "memory/memory.stat": "inactive_file 1\ntotal_inactive_file 500",
            },
            3000,
        ),
        ({"cgroup": "0::/", "memory.max": "100", "memory.current": "150"}, 0),
    ],
)
def test_cgroup_limits_bound_available_memory(tmp_path, monkeypatch, files, expected):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=9000))
    for name, content in files.items():
        path = tmp_path / ("proc/self" if name == "cgroup" else "sys/fs/cgroup") / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content + "\n")
    assert available_memory(tmp_path) == expected


@pytest.mark.parametrize(
    ("asked", "trained", "available", "context", "notice"),
    [
        (None, 8192, 10**5, 8192, ""),
        (None, 131072, 10**6, 32768, ""),
        (None, 8192, 3100, 2048, "lowered from 8192 to 2048"),
        (65536, 131072, 10**6, 65536, ""),
        (9000, 8192, 10**5, 9000, "beyond the 8192"),
    ],
)
def test_choosing_a_context(caplog, asked, trained, available, context, notice):
    assert choose_context("m", asked, trained, needs, available * MIB) == context
    assert len(caplog.records) == bool(notice)
    assert notice in caplog.text


def test_a_context_that_cannot_fit_is_refused_with_the_numbers():
    with pytest.raises(CapacityError) as error:
        choose_context("m", 4096, 8192, needs, 3072 * MIB)
    assert str(error.value) == (
        "m with a context of 4096 needs 5.00 GiB (weights 1000 MiB, K/V 4.00 GiB, scratch 24 MiB), "
        "but 3.00 GiB of memory is available; --ctx 2048 is the most that fits"
    )


def test_weights_that_cannot_fit_are_refused():
    with pytest.raises(CapacityError, match=r"900 MiB of memory is available; .* smaller quantization"):
        choose_context("m", None, 8192, needs, 900 * MIB)


@given(st.integers(0, 50_000), st.integers(2, 40_000))
def test_the_largest_context_fits_and_little_more_would(available, at_most):
    context = largest_context(needs, available * MIB, at_most)
    assert context <= at_most
    assert context == 0 or needs(context).total <= available * MIB
    assert context == at_most or needs(min(context + 256, at_most)).total > available * MIB
