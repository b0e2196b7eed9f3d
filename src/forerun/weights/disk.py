"""A weight file on disk, read by position.

Nothing is mapped: mapped pages count as resident memory, and a mapped file that shrinks kills the process.
"""

import math
import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from forerun.contracts.errors import ModelError
from forerun.util.files import change_time
from forerun.weights.quant import TYPES
from forerun.weights.stored import StoredTensor

MAX_TENSORS = 1 << 18

SAMPLES = 128
SAMPLE_BYTES = 1024

RAW_BYTES = {"I8": 1, "U8": 1, "F8_E4M3": 1, "F8_E8M0": 1, "BOOL": 1, "I32": 4, "I64": 8}
"""A value's size in the types that `scaled.py` takes."""

_LOOKALIKES = {
    b"version https://git-lfs": "a Git LFS pointer, not the weights; run `git lfs pull`",
    b"<!doctype html": "a web page, not the weights; download the file itself",
    b"<html": "a web page, not the weights; download the file itself",
    b"pk\x03\x04": "a ZIP or PyTorch archive; Forerun reads GGUF and safetensors",
}


def quoted(value: object) -> str:
    """A value from a file, made short and safe for a one-line message."""
    text = repr(value)
    return text if len(text) <= 80 else f"{text[:77]}..."


class Entry(NamedTuple):
    """What a header claims about one tensor."""

    name: str
    kind: str
    shape: tuple[int, ...]
    offset: int
    """From the start of the file."""

    @property
    def row_bytes(self) -> int:
        columns = self.shape[-1]
        return (
            RAW_BYTES[self.kind] * columns if self.kind in RAW_BYTES else TYPES[self.kind].row_bytes(columns)
        )

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape[:-1]) * self.row_bytes


@dataclass(frozen=True)
class WeightFile:
    """One version of a file. Each read opens it afresh, and checks that it is still that version."""

    path: Path
    resolved: Path
    size: int
    modified: int
    changed: int = 0
    """The inode's time, which no program can set."""

    @classmethod
    def at(cls, path: Path) -> "WeightFile":
        try:
            status, changed = path.stat(), change_time(path)
        except OSError as error:
            raise ModelError(f"{path}: {error.strerror}") from None
        if not stat.S_ISREG(status.st_mode):
            raise ModelError(f"{path}: not a regular file")
        if status.st_size == 0:
            raise ModelError(f"{path}: the file is empty")
        return cls(path, path.resolve(), status.st_size, status.st_mtime_ns, changed)

    @cached_property
    def fingerprint(self) -> str:
        """Differs when the bytes do, without reading them all.

        A file that is written again gets a new inode time. Where a file system fixes that too, as a read-only
        image does, other weights show in the samples.
        """
        digest = xxhash.xxh3_128(f"{self.size} {self.modified} {self.changed}".encode())
        with self.open() as stream:
            for start in range(0, self.size, max(self.size // SAMPLES, SAMPLE_BYTES)):
                stream.seek(start)
                digest.update(stream.read(SAMPLE_BYTES))
        return digest.hexdigest()

    def error(self, cause: str) -> ModelError:
        return ModelError(f"{self.path}: {cause}")

    @contextmanager
    def open(self) -> Iterator[BinaryIO]:
        try:
            with self.resolved.open("rb") as stream:
                yield stream
                status = os.fstat(stream.fileno())
        except OSError as error:
            raise self.error(error.strerror or str(error)) from None
        if (status.st_size, status.st_mtime_ns) != (self.size, self.modified):
            raise self.error("the file changed while it was being read")

    def refuse_lookalike(self, start: bytes) -> None:
        """Name the things that are commonly saved in place of weights, given the first bytes."""
        start = start.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
        for signature, what in _LOOKALIKES.items():
            if start.startswith(signature):
                raise self.error(f"this is {what}")

    def tensors(self, entries: Iterable[Entry]) -> dict[str, StoredTensor]:
        """The entries as tensors, once they are known to lie within the file and apart."""
        tensors: dict[str, StoredTensor] = {}
        end = 0
        for entry in sorted(entries, key=lambda entry: entry.offset):
            name, kind, shape, offset = entry
            if name in tensors:
                raise self.error(f"damaged: tensor {quoted(name)} is listed twice")
            if offset < end:
                raise self.error(f"damaged: tensor {quoted(name)} overlaps the one before it")
            end = offset + entry.nbytes
            origin = f"{self.resolved}|{self.fingerprint}|{offset}"
            tensors[name] = StoredTensor(name, kind, shape, origin, partial(self._rows, entry))
        if end > self.size:
            raise self.error(
                f"truncated: its tensors need {end:,} bytes and the file has {self.size:,}; download it again"
            )
        return tensors

    def _rows(self, entry: Entry, start: int, stop: int) -> NDArray[np.uint8]:
        if not 0 <= start <= stop <= math.prod(entry.shape[:-1]):
            raise IndexError(f"rows {start} to {stop} of {entry.name}, whose shape is {entry.shape}")
        row_bytes = entry.row_bytes
        rows = np.empty((stop - start, row_bytes), np.uint8)
        with self.open() as stream:
            stream.seek(entry.offset + start * row_bytes)
            if stream.readinto(rows.reshape(-1).data) != rows.nbytes:  # type: ignore[attr-defined]
                raise self.error("the file changed while it was being read")
        return rows


class Files:
    """Where a model's files are read from. This class reads the disk; a repository reads the hub."""

    def has(self, path: Path) -> bool:
        return path.exists()

    def at(self, path: Path) -> WeightFile:
        return WeightFile.at(path)


DISK = Files()
