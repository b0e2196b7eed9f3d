"""Reads text files as people save them: UTF-8 or UTF-16, with or without a mark, and any line ending."""

import codecs
from pathlib import Path
from typing import BinaryIO

from forerun.contracts.errors import ForerunError

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),  # before UTF-16's mark, which it starts with
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def _encoding(data: bytes) -> str:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows as a zero in every other byte.
    even, odd = data[0:512:2], data[1:512:2]
    if 2 * odd.count(0) > len(odd) and 0 not in even:
        return "utf-16-le"
    if 2 * even.count(0) > len(even) and odd and 0 not in odd:
        return "utf-16-be"
    return "utf-8"


def read_stream(stream: BinaryIO, name: str, limit: int, error: type[ForerunError]) -> str:
    """At most `limit` bytes as text with `\\n` line endings. Anything else raises `error`."""
    data = stream.read(limit + 1)
    if len(data) > limit:
        raise error(f"{name} is larger than the limit of {limit >> 20} MiB")
    try:
        text = data.decode(_encoding(data))
    except UnicodeDecodeError as problem:
        line = data.count(b"\n", 0, problem.start) + 1
        raise error(
            f"{name}, line {line}: byte {data[problem.start]:#04x} is not valid {problem.encoding.upper()}; "
            "save the text as UTF-8"
        ) from None
    if "\0" in text:
        raise error(f"{name} holds binary data, not text")
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: Path, limit: int, error: type[ForerunError]) -> str:
    try:
        with path.open("rb") as stream:
            return read_stream(stream, str(path), limit, error)
    except OSError as problem:
        raise error(f"cannot read {path}: {problem.strerror or problem}") from None
