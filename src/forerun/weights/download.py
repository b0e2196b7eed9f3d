"""A repository on the hub, whose files `huggingface_hub` fetches into its cache."""

import hashlib
import os
import re
import shutil
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, Self

import huggingface_hub as hf
from filelock import FileLock
from huggingface_hub import constants
from huggingface_hub.file_download import http_get
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from forerun.contracts.errors import ModelError
from forerun.contracts.progress import Progress
from forerun.weights.disk import Files, WeightFile, quoted
from forerun.weights.folder import is_plain_name
from forerun.weights.hub_cache import home_of
from forerun.weights.hub_errors import ask
from forerun.weights.hub_progress import reporting
from forerun.weights.remote import RemoteFile

RESUMED_SIZES = range(1 << 26, constants.MAX_HTTP_DOWNLOAD_SIZE)
"""A smaller file is as quickly begun again, and the hub serves a larger one only through Xet."""


class Repository(Files):
    """A repository's main branch."""

    def __init__(self, repo: str, progress: Progress | None) -> None:
        self.repo, self._home, self._progress = repo, home_of(repo), progress
        self._endpoint = (os.environ.get("HF_ENDPOINT") or constants.ENDPOINT).rstrip("/")
        api, timeout = hf.HfApi(self._endpoint), constants.HF_HUB_DOWNLOAD_TIMEOUT
        info = ask(repo, partial(api.model_info, repo, files_metadata=True, timeout=timeout))
        if not re.fullmatch("[0-9a-f]{40}", info.sha or ""):
            raise ModelError(f"{repo}: the hub's reply is not understood ({quoted(info.sha)} as a hash)")
        self._revision, self._moved = "main", False
        self._asked: dict[str, None] = {}
        self.snapshot = self._home / "snapshots" / str(info.sha)
        files = [file for file in info.siblings or () if all(map(is_plain_name, file.rfilename.split("/")))]
        self.sizes = {file.rfilename: file.size or 0 for file in files}
        """Of every file. A mirror may list none; `size` then asks."""

    def at_commit(self, commit: str) -> Self:
        """Fetch into an earlier snapshot instead."""
        self._revision, self.snapshot = commit, self.snapshot.with_name(commit)
        return self

    def size(self, name: str) -> int:
        if not self.sizes[name]:
            self.sizes[name] = self._describe(name).size or 0
        return self.sizes[name]

    def has(self, path: Path) -> bool:
        return path.relative_to(self.snapshot).as_posix() in self.sizes

    def at(self, path: Path) -> WeightFile:
        if path.exists():
            return WeightFile.at(path)
        name = path.relative_to(self.snapshot).as_posix()
        return RemoteFile(path, path, self.size(name), 0, url=self._url(name), label=f"{self.repo}/{name}")

    def require(self, names: Sequence[str]) -> None:
        if missing := [name for name in names if name not in self.sizes]:
            raise ModelError(f"{self.repo}: the repository lacks {quoted(missing[0])}")

    def fetch(self, names: Sequence[str]) -> None:
        """Put these files in `snapshot`. Each appears there whole, or not at all.

        A mirror may list one commit and serve another. `snapshot` then moves to that one, but only once.
        """
        self.require(names)
        self._asked |= dict.fromkeys(names)
        names = [name for name in names if not (self.snapshot / name).exists()]
        large = {name: self._blob(name) for name in names if self.size(name) in RESUMED_SIZES}
        self._check_space(names, [blob for blob in large.values() if blob])
        for name in names:
            with reporting(name, self.size(name), self._progress) as bar:
                if blob := large.get(name):
                    self._resume(name, blob, bar)
                path = Path(ask(self.repo, partial(self._download, name, bar)))
            if blob and not path.is_symlink():
                blob.unlink(missing_ok=True)  # without symbolic links, the library has copied it
            if not (self.snapshot / name).exists():
                if self._moved:
                    raise ModelError(f"{self.repo}: the repository changed during the download; try again")
                self.snapshot, self._moved = path.parents[name.count("/")], True
                return self.fetch([*self._asked])

    def _url(self, name: str) -> str:
        return hf.hf_hub_url(self.repo, name, revision=self.snapshot.name, endpoint=self._endpoint)

    def _describe(self, name: str) -> hf.HfFileMetadata:
        return ask(self.repo, partial(hf.get_hf_file_metadata, self._url(name)))

    def _download(self, name: str, bar: Any) -> str:
        where: dict[str, Any] = {"cache_dir": self._home.parent, "endpoint": self._endpoint}
        return str(hf.hf_hub_download(self.repo, name, revision=self._revision, tqdm_class=bar, **where))

    def _blob(self, name: str) -> Path | None:
        """Where the library looks for a large file's contents: under their SHA-256."""
        etag = self._describe(name).etag or ""
        return self._home / "blobs" / etag if re.fullmatch("[0-9a-f]{64}", etag) else None

    def _check_space(self, names: Sequence[str], blobs: Sequence[Path]) -> None:
        held = (path for blob in blobs for path in (blob, blob.with_suffix(".incomplete")) if path.exists())
        needed = sum(map(self.size, names)) - sum(path.stat().st_size for path in held)
        self._home.parent.mkdir(parents=True, exist_ok=True)
        if needed > (free := shutil.disk_usage(self._home.parent).free):
            raise ModelError(
                f"{self.repo}: the download needs {needed / 1e9:.1f} GB and {self._home.parent} has "
                f"{free / 1e9:.1f} GB free; make room, or set HF_HOME to another disk"
            )

    def _resume(self, name: str, blob: Path, bar: Any) -> None:
        """`hf_hub_download` discards a partial file, so the library's transfer gets one here that is kept."""
        size, begun = self.size(name), blob.with_suffix(".incomplete")
        lock = self._home.parent / ".locks" / self._home.name / f"{blob.name}.lock"  # the library's own

        def transfer() -> None:
            with begun.open("ab") as file:
                done, headers = min(file.tell(), size), build_hf_headers()
                http_get(
                    self._url(name),
                    file,
                    resume_size=done,
                    headers=headers,
                    expected_size=size,
                    tqdm_class=bar,
                )

        blob.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(lock):
            if (self.snapshot / name).exists() or _is_intact(blob):
                return
            ask(self.repo, transfer)
            if not _is_intact(begun):
                begun.unlink()
                raise ModelError(f"{self.repo}: {name} arrived damaged and was discarded; try again")
            begun.replace(blob)


def _is_intact(blob: Path) -> bool:
    if not blob.exists():
        return False
    with blob.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest() == blob.stem
