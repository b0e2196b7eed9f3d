"""The cache of repacked weights: files that are mapped, so that processes share them and need not read them.

A pack is `NAME.packed`, which holds matrices end to end, and `NAME.index`, which lists them. It lies in the
folder of the weight file that they come from. A load that needs more of that file, as for an MTP head, adds a
pack of only what is new.

A pack's checksum is verified before use, unless that has been done within a week and since the machine
started, and the file has not changed since. After a start the weights must come from the disk anyway.
"""

import errno
import json
import logging
import mmap
import os
import shutil
import threading
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np
import psutil
import xxhash

from forerun.contracts.progress import Progress
from forerun.util import checksummed
from forerun.util.files import change_time, remove_abandoned, replacing
from forerun.util.memory import format_bytes
from forerun.weights.model_cache import ModelCache, weights_folder
from forerun.weights.quant import Bytes
from forerun.weights.stored import FileVersion

INDEX_MAGIC = b"forerun packs 1\n"
MAX_INDEX_BYTES = 1 << 26
TRUSTED_SECONDS = 7 * 24 * 3600
ORPHANED_SECONDS = 24 * 3600
"""How long a pack outlasts its weight file, which may be on a disk that is unplugged."""

SPARE_DISK = 1 << 30
PADDING = 4096
"""A kernel may read a little past its matrix."""

_PIECE = 1 << 26

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Index:
    fingerprint: str
    sizes: dict[str, int]
    """Of each matrix by its key, in the file's order."""
    checksum: str
    stamp: str
    """The file's state when it was last known to be whole."""
    verified: float

    @classmethod
    def read(cls, path: Path) -> "_Index | None":
        data = checksummed.load(path, MAX_INDEX_BYTES, INDEX_MAGIC)
        return cls(**json.loads(data)) if data else None

    def save(self, path: Path) -> None:
        checksummed.save(path, json.dumps(asdict(self)).encode(), INDEX_MAGIC)


def _stamp(path: Path) -> str:
    status, started = path.stat(), int(psutil.boot_time()) // 60
    return f"{status.st_size} {status.st_mtime_ns} {change_time(path)} {started}"


def _checksum(data: Bytes, progress: Progress | None) -> str:
    digest = xxhash.xxh3_128()
    for start in range(0, len(data), _PIECE):
        digest.update(data[start : start + _PIECE].data)
        if progress:
            progress("Checking cached weights", min(start + _PIECE, len(data)), len(data))
    return digest.hexdigest()


def _map(path: Path) -> tuple[Bytes, str]:
    with path.open("rb") as file:
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        with suppress(AttributeError, OSError):
            mapping.madvise(mmap.MADV_HUGEPAGE)
        return np.frombuffer(mapping, np.uint8), _stamp(path)


def _delete(index: Path) -> None:
    """Windows deletes no mapped file. Its index then stays, so that a later load tries again."""
    with suppress(OSError):
        index.with_suffix(".packed").unlink(missing_ok=True)
        index.unlink()


def split(memory: Bytes, sizes: Mapping[str, int]) -> dict[str, Bytes]:
    """The matrices that lie end to end in `memory`."""
    ends = np.cumsum([*sizes.values()]).tolist()
    return {key: memory[end - size : end] for (key, size), end in zip(sizes.items(), ends, strict=True)}


class Packs:
    """Of one weight file."""

    def __init__(self, version: FileVersion) -> None:
        self._fingerprint, self._cache = version.fingerprint, ModelCache(version.path)
        self._writer_name = f"forerun-pack-{self._cache.folder}"

    def find(self, keys: Iterable[str], progress: Progress | None) -> dict[str, Bytes]:
        """Those of the matrices that are cached and whole, mapped."""
        self.wait()
        wanted = {*keys}
        found: dict[str, Bytes] = {}
        for path in sorted(self._cache.folder.glob("*.index")):
            index = _Index.read(path)
            if not index or index.fingerprint != self._fingerprint:
                _delete(path)
            elif wanted & index.sizes.keys() and (memory := self._open(path, index, progress)) is not None:
                found |= {key: matrix for key, matrix in split(memory, index.sizes).items() if key in wanted}
                wanted -= found.keys()
        return found

    def add(self, sizes: Mapping[str, int], blocks: Iterable[Bytes]) -> bool:
        """Write a pack whose bytes are the blocks'. If that cannot be done, say why and return False."""
        path = self._cache.folder / f"{xxhash.xxh3_64_hexdigest(ascii(sizes).encode())}.packed"
        total, digest = sum(sizes.values()), xxhash.xxh3_128()
        try:
            self._cache.create()
            self._cache.mark_used(create=False)
            _prune()
            if (free := shutil.disk_usage(path.parent).free) < total + min(SPARE_DISK, 10 * total):
                raise OSError(
                    errno.ENOSPC, f"they take {format_bytes(total)}, and {format_bytes(free)} is free"
                )
            with replacing(path) as temporary, temporary.open("xb") as file:
                for block in blocks:
                    digest.update(block.data)
                    file.write(block.data)
                digest.update(bytes(PADDING))
                file.write(bytes(PADDING))
            index = _Index(self._fingerprint, {**sizes}, digest.hexdigest(), _stamp(path), time.time())
            index.save(path.with_suffix(".index"))
        except OSError as error:
            if os.path.exists(self._cache.source):  # noqa: PTH110 (or the model has just been removed)
                _log.warning(
                    "the repacked weights cannot be cached in %s (%s), so the next start repacks them again; "
                    "FORERUN_CACHE_DIR names another folder",
                    weights_folder(),
                    error.strerror or error,
                )
            return False
        return True

    def add_in_background(self, sizes: Mapping[str, int], memory: Bytes) -> None:
        """The process waits for it before it ends."""
        threading.Thread(
            target=self.add, args=(sizes, [memory]), name=self._writer_name, daemon=False
        ).start()

    def wait(self) -> None:
        """For what this process is writing here."""
        for thread in threading.enumerate():
            if thread.name == self._writer_name and thread.is_alive():
                thread.join()

    def _open(self, path: Path, index: _Index, progress: Progress | None) -> Bytes | None:
        try:
            memory, stamp = _map(path.with_suffix(".packed"))
        except (OSError, ValueError):  # an empty file cannot be mapped
            _delete(path)
            return None
        trusted = stamp == index.stamp and 0 <= time.time() - index.verified < TRUSTED_SECONDS
        if not trusted and _checksum(memory, progress) != index.checksum:
            _log.warning("%s is damaged, so the weights are repacked", path.with_suffix(".packed"))
            del memory  # Windows deletes no mapped file
            _delete(path)
            return None
        with suppress(OSError):
            if trusted:
                os.utime(path)
            else:
                replace(index, stamp=stamp, verified=time.time()).save(path)
        return memory


def remove_unfinished() -> None:
    """What a process that was killed while it wrote has left."""
    for folder in {weights_folder(), *(path.parent for path in weights_folder().glob("*/.*.part"))}:
        remove_abandoned(folder)


def _prune() -> None:
    """Drop the packs that have long gone unused, and sooner all that was made from a file that is gone."""

    def idle(path: Path) -> float:
        index = path.with_suffix(".index")
        return time.time() - (index if index.exists() else path).stat().st_mtime

    with suppress(OSError):
        for path in [*weights_folder().glob("*.packed"), *weights_folder().glob("*/*.packed")]:
            if idle(path) > checksummed.UNUSED_SECONDS:
                _delete(path.with_suffix(".index"))
        for cache in ModelCache.all():
            if not cache.source.exists() and time.time() - (cache.last_used or 0) > ORPHANED_SECONDS:
                shutil.rmtree(cache.folder)
