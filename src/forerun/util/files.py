"""Where Forerun keeps its caches, and how it writes any file."""

import os
import re
import secrets
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import platformdirs

_PART = re.compile(r"\..*\.(?P<process>[0-9a-f]{8})?[0-9a-f]{8}\.part")
_ABANDONED_SECONDS = 24 * 3600
_REPLACE_DELAYS = (0.01, 0.05, 0.2, 0.5, 1.0) if sys.platform == "win32" else ()
"""Windows replaces no file that a reader or a virus scanner has open, which is seldom for long."""


def cache_folder() -> Path:
    """Holds only what can be rebuilt. It may not exist yet."""
    return Path(os.environ.get("FORERUN_CACHE_DIR") or platformdirs.user_cache_path("forerun")).expanduser()


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path beside `path`, which takes its place if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    name = path.name if len(os.fsencode(path.name)) <= 200 else path.name[:50]  # a name may have 255 bytes
    temporary = path.with_name(f".{name}.{os.getpid():08x}{secrets.token_hex(4)}.part")
    try:
        yield temporary
        _replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)


def _replace(temporary: Path, path: Path) -> None:
    for delay in _REPLACE_DELAYS:
        with suppress(PermissionError):
            temporary.replace(path)
            return
        time.sleep(delay)
    temporary.replace(path)


def remove_abandoned(folder: Path) -> None:
    """Delete what `replacing` left in one of our folders when its process was killed."""
    import psutil

    with suppress(OSError):
        for path in folder.glob(".*.part"):
            if found := _PART.fullmatch(path.name):
                ended = found["process"] and not psutil.pid_exists(int(found["process"], 16) % (1 << 31))
                if ended or path.stat().st_mtime < time.time() - _ABANDONED_SECONDS:
                    path.unlink()


def owner_only(path: Path) -> BinaryIO:
    """Create a file that no other user can read, even for a moment."""
    if sys.platform == "win32":
        from forerun.util.windows import create_private

        return os.fdopen(create_private(path), "wb")
    return open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600))


def change_time(path: Path) -> int:
    """In nanoseconds. It moves with each write, even if the modification time is put back."""
    if sys.platform == "win32":
        from forerun.util import windows

        return windows.change_time(path)
    return path.stat().st_ctime_ns
