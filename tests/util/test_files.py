"""Atomic writes, and checksummed files."""

import subprocess
import sys
import time
from pathlib import Path

import pytest

from forerun.cache.files import CacheFiles
from forerun.util.files import owner_only, remove_abandoned, replacing
from tests.support.system import is_private

RELEASED = Path(__file__).parents[1] / "data" / "released"


def test_a_killed_writers_file_is_removed_and_a_live_ones_is_not(tmp_path):
    script = (
        "import os, pathlib, sys; from forerun.util.files import replacing\n"
        "with replacing(pathlib.Path(sys.argv[1])) as part: part.touch(); os._exit(0)"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path / "a"], check=True)
    with replacing(tmp_path / ("b" * 255)) as part:
        part.touch()
        assert len([*tmp_path.iterdir()]) == 2
        remove_abandoned(tmp_path)
        assert [*tmp_path.iterdir()] == [part]


def test_a_page_of_format_1_is_read_and_written_alike(tmp_path):
    [released] = RELEASED.glob("*.kv")
    files = CacheFiles(tmp_path, 1 << 20)
    files.write(released.name, bytes(range(64)))
    files.close()
    assert (tmp_path / released.name).read_bytes() == released.read_bytes()
    assert files.read(released.name, 64) == bytes(range(64))


def test_a_private_file_is_its_owners_alone_and_never_an_existing_one(tmp_path):
    with replacing(tmp_path / "private") as part, owner_only(part) as file:
        file.write(b"a\nb")
    assert (is_private(tmp_path / "private"), (tmp_path / "private").read_bytes()) == (True, b"a\nb")
    with pytest.raises(FileExistsError):
        owner_only(tmp_path / "private")


def test_a_file_that_is_being_read_is_replaced_once_the_reader_has_finished(tmp_path, monkeypatch):
    (path := tmp_path / "file").write_text("old")
    with path.open() as reader, replacing(path) as part:
        part.write_text("new")
        monkeypatch.setattr(time, "sleep", lambda _: reader.close())
    assert path.read_text() == "new"
