import importlib.metadata
import importlib.util
import shlex
import sys

import pytest

from forerun.config.extras import install_command

REQUIREMENTS = [
    "numpy>=2.0",
    "always; python_version >= '3'",
    "ray[serve]>=2.61; extra == 'cluster'",
    "here<4; python_version >= '3' and extra == 'cluster'",
    "elsewhere; sys_platform == 'plan9' and extra == 'cluster'",
    "torch; extra == 'gpu'",
]


@pytest.mark.skipif(sys.platform == "win32", reason="quotes for a POSIX shell")
@pytest.mark.parametrize(
    ("pip", "installer"),
    [
        (True, [sys.executable, "-m", "pip", "install"]),
        (None, ["uv", "pip", "install", "--python", sys.executable]),
    ],
)
def test_the_command_names_the_extras_packages_and_this_python(monkeypatch, pip, installer):
    monkeypatch.setattr(importlib.metadata, "requires", lambda name: REQUIREMENTS)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: pip)
    assert shlex.split(install_command("cluster")) == [*installer, "ray[serve]>=2.61", "here<4"]


def test_source_that_is_not_installed_is_told_to_install_itself(monkeypatch):
    def requires(name):
        raise importlib.metadata.PackageNotFoundError(name)

    monkeypatch.setattr(importlib.metadata, "requires", requires)
    assert install_command("gpu") == "pip install '.[gpu]' in Forerun's folder"
