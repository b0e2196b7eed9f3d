"""A weight file that stays on the hub, and is read by range requests."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, BinaryIO

import huggingface_hub as hf
import xxhash
from huggingface_hub import constants
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

from forerun.contracts.errors import ModelError
from forerun.weights.disk import WeightFile
from forerun.weights.hub_errors import ask

READ_AHEAD = 1 << 16


@dataclass(frozen=True)
class RemoteFile(WeightFile):
    """`path` is where the file would be cached. `url` names a commit, so its bytes never change."""

    url: str = ""
    label: str = ""

    @cached_property
    def fingerprint(self) -> str:
        return xxhash.xxh3_128_hexdigest(self.url.encode())

    def error(self, cause: str) -> ModelError:
        return ModelError(f"{self.label}: {cause}")

    @contextmanager
    def open(self) -> Iterator[BinaryIO]:
        with io.BufferedReader(_Ranges(self), READ_AHEAD) as stream:
            yield stream

    def get(self, start: int, stop: int) -> bytearray:
        headers = {**build_hf_headers(), "Accept-Encoding": "identity", "Range": f"bytes={start}-{stop - 1}"}
        data, timeout = bytearray(), constants.HF_HUB_DOWNLOAD_TIMEOUT
        with hf.get_session().stream("GET", self.url, headers=headers, timeout=timeout) as response:
            hf_raise_for_status(response)
            skip = 0 if response.status_code == 206 else start  # some mirrors ignore ranges
            for chunk in response.iter_bytes():
                data += chunk[skip : skip + stop - start - len(data)]
                skip = max(0, skip - len(chunk))
                if len(data) == stop - start and response.status_code != 206:
                    break
        return data


class _Ranges(io.RawIOBase):
    def __init__(self, file: RemoteFile) -> None:
        self._file, self._at = file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self._file.size)[whence]
        return self._at

    def readinto(self, buffer: Any) -> int:
        stop = min(self._at + len(buffer), self._file.size)
        if stop <= self._at:
            return 0
        data = ask(self._file.label, partial(self._file.get, self._at, stop))
        buffer[: len(data)] = data
        self._at += len(data)
        return len(data)
