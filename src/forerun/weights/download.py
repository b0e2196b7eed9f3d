"""Fetches a repository's files into the Hugging Face cache, in the layout that `huggingface_hub` shares.

That library gives the addresses, the token and the connection. The transfer is done here because its own
discards a partial file when the process ends.
"""

import hashlib
import os
import re
import shutil
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, NamedTuple

import huggingface_hub as hf
from filelock import FileLock
from huggingface_hub import constants, errors
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]
from rich import progress as bars
from rich.console import Console

from forerun.contracts.errors import ModelError
from forerun.contracts.progress import Progress
from forerun.util.files import replacing
from forerun.weights.disk import quoted
from forerun.weights.folder import is_plain_name

RETRY_PAUSES = (0.5, 2.0, 5.0)
"""Seconds to wait after each attempt in a row that gained nothing; after the last, the download fails."""

MAX_HTTP_BYTES = 50 * 10**9
"""The hub serves larger files only through its Xet protocol."""


class _File(NamedTuple):
    name: str
    url: str
    etag: str
    size: int


class Repository:
    """A repository's main branch, held at the commit it had when this was made."""

    def __init__(self, repo: str, home: Path, progress: Progress | None) -> None:
        self._repo, self._home, self._progress = repo, home, progress
        self._endpoint = (os.environ.get("HF_ENDPOINT") or constants.ENDPOINT).rstrip("/")
        with self._explaining():
            info = hf.HfApi(self._endpoint).model_info(repo, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT)
        self._commit = self._identifier(info.sha)
        self.snapshot = home / "snapshots" / self._commit
        listed = (sibling.rfilename for sibling in info.siblings or ())
        self.names = {name for name in listed if all(map(is_plain_name, name.split("/")))}

    def fetch(self, names: Sequence[str]) -> None:
        """Put these files in `snapshot`. Each appears there whole and checked, or not at all."""
        if missing := [name for name in names if name not in self.names]:
            raise ModelError(f"{self._repo}: the repository lacks {quoted(missing[0])}")
        files = [self._describe(name) for name in names if not (self.snapshot / name).exists()]
        self._check_space(files)
        for file in files:
            lock = self._home.parent / ".locks" / self._home.name / f"{file.etag}.lock"
            lock.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(lock):  # the lock that huggingface_hub takes, too
                if not (self.snapshot / file.name).exists() and file.size <= MAX_HTTP_BYTES:
                    self._download(file)
                    self._link(file)
            if file.size > MAX_HTTP_BYTES:
                self._delegate(file)

    def mark_current(self) -> None:
        """Make this snapshot the one that the cache offers."""
        with replacing(self._home / "refs" / "main") as temporary:
            temporary.write_text(self._commit)

    def _identifier(self, text: str | None) -> str:
        """A commit or a checksum, which becomes a file's name."""
        if not text or not re.fullmatch(r"[\w-]{1,128}", text, re.ASCII):
            raise ModelError(f"{self._repo}: the hub's reply is not understood ({quoted(text)} as a hash)")
        return text

    def _describe(self, name: str) -> _File:
        url = hf.hf_hub_url(self._repo, name, revision=self._commit, endpoint=self._endpoint)
        with self._explaining():
            found = hf.get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT)
        if found.size is None:
            raise ModelError(f"{self._repo}: the hub gives no size for {name}")
        return _File(name, url, self._identifier(found.etag), found.size)

    def _blob(self, file: _File) -> Path:
        return self._home / "blobs" / file.etag

    def _partial(self, file: _File) -> Path:
        return self._home / "blobs" / f"{file.etag}.incomplete"

    def _check_space(self, files: Sequence[_File]) -> None:
        held = (path for file in files for path in (self._blob(file), self._partial(file)) if path.exists())
        needed = sum(file.size for file in files) - sum(path.stat().st_size for path in held)
        (self._home / "blobs").mkdir(parents=True, exist_ok=True)
        if needed > (free := shutil.disk_usage(self._home).free):
            raise ModelError(
                f"{self._repo}: the download needs {needed / 1e9:.1f} GB and {self._home.parent} has "
                f"{free / 1e9:.1f} GB free; make room, or set HF_HOME to another disk"
            )

    def _download(self, file: _File) -> None:
        if self._blob(file).exists() and _intact(self._blob(file), file):
            return
        partial = self._partial(file)
        with partial.open("ab") as stream, self._reporting(file) as report:
            failures, furthest = 0, stream.tell()
            while stream.tell() < file.size:
                try:
                    self._transfer(file, stream, report)
                except _Interrupted as error:
                    failures = 0 if stream.tell() > furthest else failures + 1
                    furthest = max(furthest, stream.tell())
                    if failures > len(RETRY_PAUSES):
                        raise ModelError(
                            f"{self._repo}: the download of {file.name} stopped at {stream.tell():,} of "
                            f"{file.size:,} bytes ({error}); try again, and it will resume"
                        ) from None
                    time.sleep(RETRY_PAUSES[failures - 1] if failures else 0)
        if not _intact(partial, file):
            partial.unlink()
            raise ModelError(f"{self._repo}: {file.name} arrived damaged and was discarded; try again")
        partial.replace(self._blob(file))

    def _transfer(self, file: _File, stream: BinaryIO, report: Callable[[int], None]) -> None:
        """Append the rest of the file to `stream`."""
        for chunk in self._chunks(file, stream):
            stream.write(chunk)
            report(min(stream.tell(), file.size))
            if stream.tell() > file.size:
                return
        if stream.tell() < file.size:
            raise _Interrupted("the reply ended early")

    def _chunks(self, file: _File, stream: BinaryIO) -> Iterator[bytes]:
        """A generator, so that the errors caught here are the network's and never the writer's."""
        headers = {**build_hf_headers(), "Accept-Encoding": "identity"}
        if stream.tell():
            headers["Range"] = f"bytes={stream.tell()}-"
        timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
        try:
            # The client drops the token when a redirect leaves the hub.
            with hf.get_session().stream("GET", file.url, headers=headers, timeout=timeout) as response:
                hf_raise_for_status(response)
                if response.status_code != 206:  # the whole file, whatever range was asked for
                    stream.truncate(stream.seek(0))
                yield from response.iter_bytes()
        except Exception as error:
            if _status(error) in (401, 403, 404):
                raise self._explain(error) from None
            raise _Interrupted(_cause(error)) from None

    def _link(self, file: _File) -> None:
        path = self.snapshot / file.name
        with replacing(path) as temporary:
            try:
                temporary.symlink_to(os.path.relpath(self._blob(file), path.parent))
            except OSError:  # no symbolic links here, as is usual on Windows
                self._blob(file).replace(temporary)

    def _delegate(self, file: _File) -> None:
        with self._explaining():
            hf.hf_hub_download(
                self._repo,
                file.name,
                revision=self._commit,
                cache_dir=self._home.parent,
                endpoint=self._endpoint,
            )

    @contextmanager
    def _reporting(self, file: _File) -> Iterator[Callable[[int], None]]:
        label = f"Downloading {file.name}"
        if progress := self._progress:
            yield lambda done: progress(label, done, file.size)
            return
        columns = (
            bars.TextColumn("{task.description}", markup=False),
            bars.BarColumn(),
            bars.DownloadColumn(),
            bars.TransferSpeedColumn(),
            bars.TimeRemainingColumn(),
        )
        console = Console(file=sys.stderr)
        with bars.Progress(
            *columns, console=console, transient=True, redirect_stdout=False, disable=not console.is_terminal
        ) as bar:
            task = bar.add_task(label, total=file.size)
            yield lambda done: bar.update(task, completed=done)

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the HTTP client, and so its exceptions, differ between hub versions
            raise self._explain(error) from None

    def _explain(self, error: Exception) -> ModelError:
        absent, status = "not a local path or a cached model", _status(error)
        if isinstance(error, errors.GatedRepoError):
            cause = "the repository is gated; accept its terms, then run `hf auth login` or set HF_TOKEN"
        elif status == 404 or isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
            cause = "no such file, folder or repository (a private one needs `hf auth login` or HF_TOKEN)"
        elif isinstance(error, errors.OfflineModeIsEnabled):
            cause = f"{absent}, and HF_HUB_OFFLINE forbids a download"
        elif status in (401, 403):
            cause = f"{absent}, and the hub refuses access ({_cause(error)}); check the name and your token"
        elif status:
            cause = f"{absent}, and the hub is not serving it ({_cause(error)}); try again later"
        else:
            cause = f"{absent}, and the hub cannot be reached ({_cause(error)})"
        return ModelError(f"{self._repo}: {cause}")


class _Interrupted(Exception):
    """A transfer ended early, and is worth another attempt."""


def _status(error: Exception) -> int | None:
    return error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None


def _cause(error: Exception) -> str:
    if status := _status(error):
        return f"HTTP {status}"
    return " ".join(str(error).split())[:120] or type(error).__name__


def _intact(path: Path, file: _File) -> bool:
    """A large file's tag is its SHA-256. A small one's is Git's, which mirrors need not keep."""
    if path.stat().st_size != file.size:
        return False
    if not re.fullmatch("[0-9a-f]{64}", file.etag):
        return True
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest() == file.etag
