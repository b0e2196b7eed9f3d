"""Keeps every test repeatable, and apart from the developer's own settings."""

import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "forerun", derandomize=True, database=None, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("forerun")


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
    for name in ("XDG_CONFIG_HOME", "XDG_STATE_HOME", "XDG_DATA_HOME"):
        patch.setenv(name, str(Path(scratch.name, name.lower())))


@pytest.fixture(scope="session", autouse=True)
def away_from_the_developers_settings_file(tmp_path_factory):
    """Forerun reads a `forerun.toml` in the working folder."""
    with pytest.MonkeyPatch.context() as patch:
        if Path("forerun.toml").exists():
            patch.chdir(tmp_path_factory.mktemp("cwd"))
        yield
