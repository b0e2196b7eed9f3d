"""When the backend is chosen, and what it says without MLX."""

import re
import sys

import pytest

import forerun
from forerun.backends import metal
from forerun.config.extras import install_command
from forerun.config.settings import Settings
from forerun.loading.backends import choose_backend


@pytest.fixture
def without_mlx(monkeypatch):
    monkeypatch.setitem(sys.modules, "mlx.core", None)


@pytest.fixture
def on_a_mac(monkeypatch):
    monkeypatch.setattr(metal, "is_apple_silicon", lambda: True)


def chosen():
    backend = choose_backend(Settings.resolve({"threads": 1, "backend": "auto"}))()
    backend.close()
    return backend.name


def test_without_the_extra_the_flag_says_what_to_install(without_mlx):
    with pytest.raises(forerun.BackendError, match=re.escape(f"needs MLX: {install_command('metal')}")):
        forerun.load("any/model", backend="metal")


def test_a_mac_without_the_extra_uses_its_cpu(on_a_mac, without_mlx):
    assert chosen() == "cpu"


def test_only_a_mac_chooses_mlx_by_itself(monkeypatch, on_a_mac):
    pytest.importorskip("mlx.core")
    assert chosen() == "metal"
    monkeypatch.setattr(metal, "is_apple_silicon", lambda: False)
    assert chosen() == "cpu"
