"""Reads text files as people save them: UTF-8 or UTF-16, with or without a mark, and any line ending."""

import json
from pathlib import Path
from typing import BinaryIO

from forerun.contracts.errors import ForerunError

_PIECE = 1 << 20
"""Read at a time, since a read allocates all that it asks for. A shorter piece is the last."""


def read_stream(stream: BinaryIO, name: str, limit: int, error: type[ForerunError]) -> str:
    """At most `limit` bytes as text with `\\n` line endings. Anything else raises `error`."""
    data = bytearray()
    while len(data) <= limit and not len(data) % _PIECE and (piece := stream.read(_PIECE)):
        data += piece
    if len(data) > limit:
        raise error(f"{name} is larger than the limit of {limit >> 20} MiB")
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as problem:
        line = data.count(b"\n", 0, problem.start) + 1
        raise error(
            f"{name}, line {line}: byte {data[problem.start]:#04x} is not valid {problem.encoding.upper()}; "
            "save the text as UTF-8"
        ) from None
    if "\0" in text:
        raise error(f"{name} holds binary data, not text; if it is text, save it as UTF-8")
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: Path, limit: int, error: type[ForerunError]) -> str:
    try:
        with path.open("rb") as stream:
            return read_stream(stream, str(path), limit, error)
    except OSError as problem:
        raise error(f"cannot read {path}: {problem.strerror or problem}") from None
