"""Keeps every test repeatable, and apart from the developer's own settings."""

import os
import platform
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "forerun", derandomize=True, database=None, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("forerun")


def pytest_addoption(parser):
    parser.addoption(
        "--gpu",
        choices=["card", "interpreter"],
        help="run only the GPU backend's tests, and all of them: on a card, or in Triton's interpreter",
    )
    parser.addoption("--metal", action="store_true", help="run only the MLX backend's tests, and all of them")
    parser.addoption("--cluster", action="store_true", help="also run the tests that start Ray")


def pytest_collection_modifyitems(config, items):
    """Tests marked `gpu` need the option, except for the few that the interpreter runs every time.

    So do those marked `metal`, except for the `everyday` ones.
    """

    def wanted(item):
        if item.get_closest_marker("cluster"):
            return config.option.cluster
        on_mlx = item.get_closest_marker("metal")
        if config.option.metal:
            return bool(on_mlx)
        if on_mlx:
            return not config.option.gpu and item.get_closest_marker("everyday")
        on_gpu = item.get_closest_marker("gpu")
        return bool(on_gpu) if config.option.gpu else not on_gpu or item.get_closest_marker("interpreted")

    config.hook.pytest_deselected(items=[item for item in items if not wanted(item)])
    items[:] = filter(wanted, items)


@pytest.hookimpl(trylast=True)
def pytest_configure(config):
    """Runs before test modules are imported, since importing the kernels fixes where they are cached."""
    patch = pytest.MonkeyPatch()
    scratch = tempfile.TemporaryDirectory(prefix="forerun-tests-")
    config.add_cleanup(scratch.cleanup)
    config.add_cleanup(patch.undo)
    for name in list(os.environ):
        if name.startswith(("FORERUN_", "DS4_", "DFLASH_")) and name != "FORERUN_PEER":
            patch.delenv(name)
    # Compiled kernels are worth keeping from one run to the next.
    cache = config.cache.mkdir("forerun") if hasattr(config, "cache") else scratch.name
    patch.setenv("FORERUN_CACHE_DIR", str(cache))
    patch.setenv("FORERUN_SCHEDULER_CACHE", "0")  # or a test would start from what an earlier one had learnt
    config.addinivalue_line("markers", "gpu: tests the GPU backend")
    config.addinivalue_line("markers", "interpreted: a gpu test that also runs without --gpu")
    config.addinivalue_line("markers", "cluster: starts Ray, and needs --cluster")
    config.addinivalue_line("markers", "metal: tests the MLX backend")
    config.addinivalue_line("markers", "everyday: a metal test that also runs without --metal")
    if hasattr(config, "workerinput") or config.getoption("numprocesses", None):
        for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"):  # the workers already fill the cores
            patch.setenv(name, "1")
    patch.setenv("MLX_ENABLE_TF32", "0")  # or the newest Macs multiply F32 matrices with fewer bits
    if (platform.system(), platform.machine()) == ("Darwin", "arm64"):
        patch.setenv("FORERUN_BACKEND", "cpu")  # most tests count on identity, which `auto` would not give
    if config.option.gpu != "card":
        patch.setenv("TRITON_INTERPRET", "1")
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
    for name in ("XDG_CONFIG_HOME", "XDG_STATE_HOME", "XDG_DATA_HOME", "WIN_PD_OVERRIDE_LOCAL_APPDATA"):
        patch.setenv(name, str(Path(scratch.name, name.lower())))


@pytest.fixture(scope="session", autouse=True)
def one_kernel_compiler_for_each_path():
    """Starting one takes longer than most kernels do, and the tests ask for kernels one at a time."""
    from forerun.backends.cpu import compilers

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compilers, "IDLE_SECONDS", 3600)
        patch.setattr(compilers, "MAX_COMPILERS", 1)
        yield


@pytest.fixture(scope="session", autouse=True)
def away_from_the_developers_settings_file(tmp_path_factory):
    """Forerun reads a `forerun.toml` in the working folder."""
    with pytest.MonkeyPatch.context() as patch:
        if Path("forerun.toml").exists():
            patch.chdir(tmp_path_factory.mktemp("cwd"))
        yield
