"""The folder that the file tools may touch, and nothing outside it."""

import io
import os
from collections.abc import Iterator
from pathlib import Path

from forerun.agent.rewriting import rewrite
from forerun.contracts.errors import ForerunError
from forerun.util.files import replacing
from forerun.util.reading import read_stream

MAX_FILE_BYTES = 4 << 20

_SKIPPED = {"node_modules", "__pycache__", "venv"}


class ToolError(ForerunError):
    """A call cannot be carried out. The model is told why, and may try something else."""


class Workspace:
    def __init__(self, root: Path) -> None:
        self.root = root.resolve()

    def locate(self, name: str) -> Path:
        """With every link followed. `~` is the home folder: one of that name is a hazard to remove."""
        try:
            if "\0" in name:
                raise ValueError
            at_home = name.replace(os.sep, "/").partition("/")[0] == "~"
            path = self.root / (Path(name).expanduser() if at_home else name)
            # To resolve a path on a network share, Windows would log in there.
            if not path.drive.startswith("\\") or path.drive == self.root.drive:
                path = path.resolve()
        except (OSError, RuntimeError, ValueError):
            raise ToolError(f"{name!r:.200} is not a usable path") from None
        if not path.is_relative_to(self.root):
            raise ToolError(f"{name} is outside the workspace; give a path relative to it")
        return path

    def locate_writable(self, name: str) -> Path:
        path = self.locate(name)
        if ".git" in (part.lower() for part in path.relative_to(self.root).parts):
            raise ToolError(f"{name} is Git's own; use a git command")  # its hooks and settings run programs
        return path

    def name_of(self, path: Path) -> str:
        return os.fsencode(path.relative_to(self.root).as_posix()).decode(errors="replace")

    def contents(self, path: Path) -> bytes:
        if not path.is_file():  # opening a pipe or a device could wait for ever
            raise ToolError(
                f"{self.name_of(path)} " + ("is not a file" if path.exists() else "does not exist")
            )
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise ToolError(f"{self.name_of(path)} is larger than the limit of {MAX_FILE_BYTES >> 20} MiB")
        return data

    def text(self, file: Path) -> str:
        """One Latin-1 letter must not hide a whole file from a search."""
        data = self.contents(file)
        try:
            return read_stream(io.BytesIO(data), self.name_of(file), MAX_FILE_BYTES, ToolError)
        except ToolError:
            if b"\0" in data:
                raise
            return io.TextIOWrapper(io.BytesIO(data), "utf-8-sig", "replace").read()

    def files(self, start: Path) -> Iterator[Path]:
        """Shallow ones first. Without hidden and installed folders, or links that lead outside."""
        folders = [start]
        for folder in folders:
            try:
                entries = sorted(folder.iterdir()) if folder.is_dir() or not folder.exists() else [folder]
            except PermissionError:
                continue
            for path in entries:
                if not os.path.isdir(path):  # noqa: PTH112 (never raises)
                    if not path.is_symlink() or Path(os.path.realpath(path)).is_relative_to(self.root):
                        yield path
                elif not (path.name.startswith(".") or path.name in _SKIPPED) and path.resolve() == path:
                    folders.append(path)  # neither a symbolic link nor one of Windows's junctions

    def replace(self, name: str, before: bytes | None, after: bytes) -> None:
        """Only if the file is still what the user was shown."""
        path = self.locate_writable(name)
        if (self.contents(path) if path.exists() else None) != before:
            raise ToolError(f"{name} has changed in the meantime; read it again")
        if before is None:
            with replacing(path) as temporary:
                temporary.write_bytes(after)
        elif os.access(path, os.W_OK):
            rewrite(path, before, after)
        else:
            raise ToolError(f"{name} is read-only")
