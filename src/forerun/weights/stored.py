"""A tensor as a model file stores it: still quantized, and read only when asked."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from forerun.weights import quant

CHUNK_VALUES = 1 << 20  # values converted at a time, so that temporaries stay in the CPU's cache
ROUNDED_VALUES = 1 << 18  # likewise, for rounding, which has more of them

_FROM_FILE = re.compile(r"(.+?)\|([0-9a-f]{32})\|", re.DOTALL)


class FileVersion(NamedTuple):
    """A weight file, as the start of its tensors' origins names it."""

    path: Path
    fingerprint: str

    @classmethod
    def of(cls, origin: str) -> "FileVersion | None":
        """None for a tensor that was made in memory."""
        found = _FROM_FILE.match(origin)
        return cls(Path(found[1]), found[2]) if found else None


@dataclass(frozen=True)
class StoredTensor:
    """A tensor seen as rows of `columns` values; leading axes are flattened into the rows."""

    name: str
    kind: str
    """A GGUF type name, such as `F16` or `Q4_K`."""
    shape: tuple[int, ...]
    """In PyTorch's order, `[out, in]`."""
    origin: str
    """Differs whenever the bytes may differ. Caches are keyed on it. A derived tensor adds to its end."""
    read: Callable[[int, int], NDArray[np.uint8]]
    """Rows `start` to `stop` as bytes, `[stop - start, row_bytes]`. Safe to call from several threads."""

    @classmethod
    def from_bytes(
        cls, name: str, kind: str, shape: tuple[int, ...], data: NDArray[np.uint8]
    ) -> "StoredTensor":
        rows = np.ascontiguousarray(data).reshape(math.prod(shape[:-1]), -1)
        return cls(
            name, kind, shape, xxhash.xxh3_128_hexdigest(rows.data), lambda start, stop: rows[start:stop]
        )

    @classmethod
    def from_floats(cls, name: str, values: NDArray[np.floating]) -> "StoredTensor":
        return cls.from_bytes(
            name, "F32", values.shape, np.ascontiguousarray(values, np.float32).view(np.uint8)
        )

    @classmethod
    def stacked(cls, name: str, parts: Sequence["StoredTensor"]) -> "StoredTensor":
        """Along a new first axis. The parts have one shape and type."""
        first, size = parts[0], parts[0].rows

        def read(start: int, stop: int) -> NDArray[np.uint8]:
            spanned = range(start // size, -(-stop // size))
            pieces = [parts[n].read(max(start - n * size, 0), min(stop - n * size, size)) for n in spanned]
            return np.concatenate(pieces) if pieces else first.read(0, 0)

        digest = xxhash.xxh3_128_hexdigest(ascii([part.origin for part in parts]).encode())
        return cls(name, first.kind, (len(parts), *first.shape), f"{first.origin}|stack {digest}", read)

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def columns(self) -> int:
        return self.shape[-1]

    @property
    def nbytes(self) -> int:
        return self.rows * quant.TYPES[self.kind].row_bytes(self.columns)

    def chunks(self, multiple: int = 1, values: int | None = None) -> Iterator[tuple[int, int]]:
        """Row ranges of about so many values, each starting at a multiple of `multiple`."""
        step = max(1, (values or CHUNK_VALUES) // (self.columns * multiple)) * multiple
        for start in range(0, self.rows, step):
            yield start, min(start + step, self.rows)

    def floats(self) -> NDArray[np.float32]:
        """The whole tensor, dequantized."""
        values = np.empty((self.rows, self.columns), np.float32)
        for start, stop in self.chunks():
            values[start:stop] = quant.dequantize(self.kind, self.read(start, stop))
        return values.reshape(self.shape)

    def take_rows(self, order: NDArray[np.integer]) -> "StoredTensor":
        """The matrix whose row `i` is this one's row `order[i]`. Quantized rows move without loss."""

        def read(start: int, stop: int) -> NDArray[np.uint8]:
            wanted = order[start:stop]
            if not len(wanted):
                return self.read(0, 0)
            first = int(wanted.min())
            return self.read(first, int(wanted.max()) + 1)[wanted - first]

        digest = xxhash.xxh3_64_hexdigest(order.astype(np.int64).tobytes())
        return replace(
            self, shape=(len(order), self.columns), origin=f"{self.origin}|rows {digest}", read=read
        )

    def cut(self, count: int) -> list["StoredTensor"]:
        """The rows, as so many equal matrices."""
        size = self.rows // count

        def part(first: int) -> StoredTensor:
            def read(start: int, stop: int) -> NDArray[np.uint8]:
                return self.read(first + start, first + stop)

            return StoredTensor(
                self.name, self.kind, (size, self.columns), f"{self.origin}|from {first}", read
            )

        return [part(number * size) for number in range(count)]

    def quantized(self, kind: str) -> "StoredTensor":
        """This tensor, rounded to `kind` as it is read. The columns must fill whole blocks."""

        def read(start: int, stop: int) -> NDArray[np.uint8]:
            rows, step = self.read(start, stop), max(1, ROUNDED_VALUES // self.columns)
            pieces = np.split(rows, range(step, len(rows), step))
            return np.concatenate(
                [quant.quantize(kind, quant.dequantize(self.kind, each)) for each in pieces]
            )

        return replace(self, kind=kind, origin=f"{self.origin}|as {kind}", read=read)
