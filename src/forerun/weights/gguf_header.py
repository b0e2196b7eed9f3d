"""Parses one GGUF file's header, trusting none of its counts.

`gguf.GGUFReader` builds several arrays for each string, which takes seconds on a real vocabulary.
"""

import struct
from typing import Any, BinaryIO

from forerun.weights.disk import MAX_TENSORS, Entry, WeightFile, quoted
from forerun.weights.quant import TYPES
from forerun.weights.scaled import integers_as_floats
from forerun.weights.stored import StoredTensor

MAX_HEADER_BYTES = 1 << 28
MAX_KEYS = 1 << 16
MAX_ITEMS = 1 << 23  # in all arrays together; a vocabulary of 262,144 tokens needs about 1.3 million
MAX_STRING_BYTES = 1 << 26  # some files embed a whole tokenizer.json
MAX_NESTING = 4
MAX_DIMENSIONS = 4

_READ_AHEAD = 1 << 20
_STRING, _ARRAY = 8, 9
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_LENGTH = struct.Struct("<Q")

# fmt: off
TYPE_NAMES = {
    0: "F32", 1: "F16", 2: "Q4_0", 3: "Q4_1", 6: "Q5_0", 7: "Q5_1", 8: "Q8_0", 9: "Q8_1", 10: "Q2_K",
    11: "Q3_K", 12: "Q4_K", 13: "Q5_K", 14: "Q6_K", 15: "Q8_K", 16: "IQ2_XXS", 17: "IQ2_XS", 18: "IQ3_XXS",
    19: "IQ1_S", 20: "IQ4_NL", 21: "IQ3_S", 22: "IQ2_S", 23: "IQ4_XS", 24: "I8", 25: "I16", 26: "I32",
    27: "I64", 28: "F64", 29: "IQ1_M", 30: "BF16", 34: "TQ1_0", 35: "TQ2_0", 39: "MXFP4", 40: "NVFP4",
    41: "Q1_0", 42: "Q2_0",
}
# fmt: on


class _Cursor:
    """Reads GGUF's values in order, holding only as much of the file as it has reached."""

    def __init__(self, file: WeightFile, stream: BinaryIO) -> None:
        self.file = file
        self.stream = stream
        self.data = bytearray(stream.read(_READ_AHEAD))
        self.at = 0
        self.items = 0

    def reach(self, end: int) -> None:
        """Make `data[:end]` available."""
        if end <= len(self.data):
            return
        if end > self.file.size:
            raise self.file.error("truncated or damaged: the header runs past the end of the file")
        if end > MAX_HEADER_BYTES:
            raise self.file.error(f"the header is larger than the limit of {MAX_HEADER_BYTES:,} bytes")
        self.data += self.stream.read(
            min(end + max(_READ_AHEAD, end // 2), MAX_HEADER_BYTES) - len(self.data)
        )
        if end > len(self.data):
            raise self.file.error("the file changed while it was being read")

    def numbers(self, code: str, count: int) -> tuple[Any, ...]:
        start, self.at = self.at, self.at + count * struct.calcsize(f"<{code}")
        self.reach(self.at)
        return struct.unpack_from(f"<{count}{code}", self.data, start)

    def integer(self, code: str) -> int:
        return int(self.numbers(code, 1)[0])

    def limited(self, count: int, limit: int, what: str) -> int:
        if count > limit:
            raise self.file.error(f"damaged: the header claims {count:,} {what}; the limit is {limit:,}")
        return count

    def strings(self, count: int) -> list[str]:
        # A warm start spends its time in this loop, hence the local names and the inlined checks.
        data, at, length_at = self.data, self.at, _LENGTH.unpack_from
        held = len(data)
        strings = []
        for _ in range(count):
            start = at + 8
            if start > held:
                self.reach(start)
                held = len(data)
            at = start + length_at(data, at)[0]
            if at > held:
                self.limited(at - start, MAX_STRING_BYTES, "bytes in a string")
                self.reach(at)
                held = len(data)
            strings.append(data[start:at].decode("utf-8", "replace"))
        self.at = at
        return strings

    def values(self, kind: int, count: int, depth: int = 0) -> list[Any]:
        if kind in _NUMBERS:
            return list(self.numbers(_NUMBERS[kind], count))
        if kind == _STRING:
            return self.strings(count)
        if kind != _ARRAY:
            raise self.file.error(f"damaged: the header holds a value of unknown type {kind}")
        self.limited(depth + 1, MAX_NESTING, "levels of nested arrays")
        return [self.array(depth + 1) for _ in range(count)]

    def array(self, depth: int) -> list[Any]:
        kind, count = self.integer("I"), self.integer("Q")
        self.items = self.limited(self.items + count, MAX_ITEMS, "array items")
        self.reach(self.at + count)  # every item takes at least a byte
        return self.values(kind, count, depth)


def read_header(file: WeightFile) -> tuple[dict[str, Any], dict[str, StoredTensor]]:
    """The file's metadata and its tensors."""
    metadata, entries = read_listing(file)
    for name, kind, shape, _ in entries:
        if kind in ("I32", "I64") and name.endswith(("tid2eid.weight", "d2t")):
            continue
        if kind not in TYPES:
            raise file.error(
                f"tensor {quoted(name)} has type {kind}, which is not supported; "
                f"the types are {', '.join(TYPES)}"
            )
        if shape[-1] % TYPES[kind].block:
            raise file.error(f"damaged: tensor {quoted(name)} of type {kind} cannot have shape {list(shape)}")
    return metadata, {name: integers_as_floats(tensor) for name, tensor in file.tensors(entries).items()}


def read_listing(file: WeightFile) -> tuple[dict[str, Any], list[Entry]]:
    """What the header claims, in types that may not be supported. Nothing need follow it in the file."""
    with file.open() as stream:
        cursor = _Cursor(file, stream)
        _read_signature(cursor)
        tensors = cursor.limited(cursor.integer("Q"), MAX_TENSORS, "tensors")
        keys = cursor.limited(cursor.integer("Q"), MAX_KEYS, "metadata keys")
        metadata: dict[str, Any] = {}
        for _ in range(keys):
            [key] = cursor.strings(1)
            if key in metadata:
                raise file.error(f"damaged: the key {quoted(key)} is listed twice")
            [metadata[key]] = cursor.values(cursor.integer("I"), 1)
        alignment = metadata.get("general.alignment", 32)
        if type(alignment) is not int or alignment <= 0 or alignment.bit_count() != 1:
            raise file.error(f"damaged: general.alignment is {quoted(alignment)}, not a power of two")
        entries = [_read_entry(cursor, alignment) for _ in range(tensors)]
    data = cursor.at + -cursor.at % alignment
    return metadata, [entry._replace(offset=data + entry.offset) for entry in entries]


def read_architecture_name(file: WeightFile) -> str:
    """Reads no further than that key, which as a rule is the first."""
    with file.open() as stream:
        cursor = _Cursor(file, stream)
        _read_signature(cursor)
        cursor.integer("Q")
        for _ in range(cursor.limited(cursor.integer("Q"), MAX_KEYS, "metadata keys")):
            [key], [value] = cursor.strings(1), cursor.values(cursor.integer("I"), 1)
            if key == "general.architecture" and isinstance(value, str):
                return value
    return ""


def _read_signature(cursor: _Cursor) -> None:
    file, start = cursor.file, bytes(cursor.data[:256])
    if not start.startswith(b"GGUF"):
        file.refuse_lookalike(start)
        if start[:4] in (b"lmgg", b"fmgg", b"tjgg"):
            raise file.error("the old GGML format is not supported; use a GGUF file")
        raise file.error("not a GGUF file")
    cursor.at = 4
    version = cursor.integer("I")
    if version in (1 << 24, 2 << 24, 3 << 24):
        raise file.error("big-endian GGUF files are not supported; use a little-endian one")
    if version not in (2, 3):
        raise file.error(f"GGUF version {version} is not supported, only versions 2 and 3")


def _read_entry(cursor: _Cursor, alignment: int) -> Entry:
    file = cursor.file
    [name] = cursor.strings(1)
    dimensions = cursor.limited(cursor.integer("I"), MAX_DIMENSIONS, "dimensions in a tensor")
    shape = cursor.numbers("Q", dimensions)[::-1] or (1,)
    number, offset = cursor.integer("I"), cursor.integer("Q")
    kind = TYPE_NAMES.get(number, f"number {number}")
    if 0 in shape:
        raise file.error(f"damaged: tensor {quoted(name)} of type {kind} cannot have shape {list(shape)}")
    if offset % alignment:
        raise file.error(f"damaged: tensor {quoted(name)} is not aligned to {alignment} bytes")
    return Entry(name, kind, shape, offset)
