"""Cache files that prove themselves whole: a header with the format, the size and a checksum, then the data.

Everything cached can be rebuilt, so a file that is missing, damaged, foreign or unwritable is never an error.
"""

import contextlib
import shutil
import struct
import time
from pathlib import Path

import numpy as np
import xxhash
from numpy.typing import NDArray

from forerun.util.files import replacing

_HEADER = struct.Struct("<16sQ16s")
_MAGIC = b"forerun cache 1\n"
_PIECE = 1 << 19  # hashed straight after it is read, while it is in the CPU's cache
_UNUSED_SECONDS = 30 * 24 * 3600
_ABANDONED_SECONDS = 24 * 3600
_SPARE_DISK = 1 << 30


def read_into(path: Path, data: NDArray[np.uint8]) -> bool:
    """Fill `data` from the file, and say whether that gave exactly what was written under this name."""
    checksum = xxhash.xxh3_128(path.name.encode())
    try:
        with path.open("rb") as file:
            magic, size, expected = _HEADER.unpack(file.read(_HEADER.size))
            if magic != _MAGIC or size != len(data):
                return False
            for start in range(0, size, _PIECE):
                piece = data[start : start + _PIECE].data
                if file.readinto(piece) != len(piece):
                    return False
                checksum.update(piece)
    except (OSError, struct.error):
        return False
    with contextlib.suppress(OSError):
        path.touch()
    return bool(checksum.digest() == expected)


def read(path: Path, limit: int) -> bytes | None:
    """The file's data, if it is whole and no longer than `limit`."""
    try:
        size = path.stat().st_size - _HEADER.size
    except OSError:
        return None
    if not 0 <= size <= limit:
        return None
    data = np.empty(size, np.uint8)
    return data.tobytes() if read_into(path, data) else None


def write(path: Path, data: bytes | memoryview) -> None:
    """Save the data if the disk can spare the room, and drop its neighbours that have long gone unused."""
    checksum = xxhash.xxh3_128(path.name.encode())
    checksum.update(data)
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        _prune(path)
        if shutil.disk_usage(path.parent).free < len(data) + min(_SPARE_DISK, 10 * len(data)):
            return
        with replacing(path) as temporary, temporary.open("wb") as file:
            file.write(_HEADER.pack(_MAGIC, len(data), checksum.digest()))
            file.write(data)


def _prune(path: Path) -> None:
    for pattern, age in (f"*{path.suffix}", _UNUSED_SECONDS), (f".*{path.suffix}.*.part", _ABANDONED_SECONDS):
        for old in path.parent.glob(pattern):
            with contextlib.suppress(OSError):
                if old.stat().st_mtime < time.time() - age:
                    old.unlink()
