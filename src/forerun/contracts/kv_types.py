"""The types in which K/V may be kept.

A quantized head is rotated by a Hadamard matrix, which spreads its few large values over all its columns. It
is then cut into blocks of 32, each with an F16 scale and a signed code for each value. So a cell is rounded
alone, once, and every row that reads it sees the same numbers.
"""

from typing import Literal, NamedTuple, TypeAlias

KeyValueType: TypeAlias = Literal["f16", "q8_0", "q4_0"]

BITS: dict[KeyValueType, int] = {"f16": 16, "q8_0": 8, "q4_0": 4}
"""Of a code. Codes are `value * (1 / scale)`, rounded to even and clipped to their range."""

KV_BLOCK = 32

DIVISORS = {8: (127.0,), 4: (8.0, 8.5, 7.25, 8.25, 7.75, 8.75)}
"""By the bits. A block's scale is minus its value of the largest size (the negative one of two), over one of
these: the first that leaves the least error. GGUF's Q4_0 always takes 8, which leaves a tenth more."""

ERROR_UNITS = 4096.0
"""Squared errors are rounded to so many parts of a squared step, so that their sum is exact in any order."""

LARGEST_QUANTIZED = 60000.0
"""Values are clipped to this first, so that a code times its scale is finite in F16."""

WIDEST_VALUE_ROTATION = 64


class Coding(NamedTuple):
    """How a layer keeps its keys, or its values."""

    bits: int = 16
    rotation: int = 0
    """The columns that are rotated together, or 0."""

    def nbytes(self, count: int) -> int:
        """Of so many values, with their scales."""
        return count * self.bits // 8 + (2 * count // KV_BLOCK if self.bits < 16 else 0)


class KeyValueTypes(NamedTuple):
    keys: KeyValueType = "f16"
    values: KeyValueType = "f16"

    def __str__(self) -> str:
        return self.keys if self.keys == self.values else f"{self.keys} keys and {self.values} values"

    def codings(self, head_dim: int) -> tuple[Coding, Coding]:
        """Heads that are not whole blocks stay F16."""
        widest = head_dim & -head_dim
        keys, values = (
            Coding(BITS[kind], size) if kind != "f16" and size >= KV_BLOCK else Coding()
            for kind, size in zip(self, (widest, min(widest, WIDEST_VALUE_ROTATION)), strict=True)
        )
        return keys, values


F16 = KeyValueTypes()
