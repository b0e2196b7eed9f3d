"""Cache files that prove themselves whole: a format's name, a checksum, then the data.

The checksum is the 128-bit XXH3 of the file's name and the data, so a renamed file is not believed.
Everything cached can be rebuilt, so a file that is missing, damaged or foreign is never an error.
"""

import contextlib
import os
import struct
import time
from pathlib import Path

import xxhash

from forerun.util.files import owner_only, remove_abandoned, replacing

MAGIC = b"forerun cache 2\n"
UNUSED_SECONDS = 30 * 24 * 3600

_HEADER = struct.Struct("16s16s")
HEADER_BYTES = _HEADER.size


def _header(magic: bytes, path: Path, data: bytes) -> bytes:
    checksum = xxhash.xxh3_128(path.name.encode())
    checksum.update(data)
    return _HEADER.pack(magic, checksum.digest())


def load(path: Path, limit: int, magic: bytes = MAGIC) -> bytes | None:
    """The file's data, if it is whole and no longer than `limit`."""
    try:
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size - HEADER_BYTES
            if not 0 <= size <= limit:
                return None
            header, data = file.read(HEADER_BYTES), file.read(size)
    except OSError:
        return None
    return data if header == _header(magic, path, data) else None


def save(path: Path, data: bytes, magic: bytes = MAGIC, *, private: bool = False) -> None:
    """Write atomically, or raise `OSError`. No other user can read a `private` file."""
    with replacing(path) as temporary, owner_only(temporary) if private else temporary.open("xb") as file:
        file.write(_header(magic, path, data))
        file.write(data)


def read(path: Path, limit: int) -> bytes | None:
    """As `load`, and mark the file as used."""
    data = load(path, limit)
    with contextlib.suppress(OSError):
        os.utime(path)
    return data


def write(path: Path, data: bytes) -> None:
    """Save the data if that is possible, and drop its neighbours that have long gone unused."""
    remove_abandoned(path.parent)
    with contextlib.suppress(OSError):
        for old in path.parent.glob(f"*{path.suffix}"):
            if old.stat().st_mtime < time.time() - UNUSED_SECONDS:
                old.unlink()
    with contextlib.suppress(OSError):
        save(path, data)
