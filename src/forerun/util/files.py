"""Where Forerun keeps its caches, and how it writes any file."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import platformdirs


def cache_folder() -> Path:
    """Holds only what can be rebuilt. It may not exist yet."""
    return Path(os.environ.get("FORERUN_CACHE_DIR") or platformdirs.user_cache_path("forerun")).expanduser()


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path beside `path`, which takes its place if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.{secrets.token_hex(4)}.part")
    try:
        yield temporary
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def owner_only(path: Path) -> BinaryIO:
    """Create a file that no other user can read, even for a moment."""
    return open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600))
