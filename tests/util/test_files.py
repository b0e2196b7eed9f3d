"""Atomic writes, and checksummed files."""

import subprocess
import sys
from pathlib import Path

from forerun.cache.files import CacheFiles
from forerun.util.files import remove_abandoned, replacing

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
