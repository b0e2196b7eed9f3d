"""Forerun's own folder for each weight file: its repacked weights, and the notes that `list` and `rm` need.

weights/KEY/source      the weight file's path; KEY is its hash
weights/KEY/used        touched when the model is opened
weights/KEY/drafter     present if the file was only fetched as another model's drafter
weights/KEY/lacks-*     names a small file that the model's repository does not have
weights/KEY/pages-*     the path of a folder that holds K/V pages of it, whose names start as KEY does
"""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import xxhash

from forerun.util.files import cache_folder, replacing

PAGE_PREFIX = 8
"""The characters of a K/V page's name that say whose it is."""


def _hash(path: Path) -> str:
    return xxhash.xxh3_64_hexdigest(os.fsencode(path))


def weights_folder() -> Path:
    return cache_folder() / "weights"


def bytes_in(paths: list[Path]) -> int:
    """A link counts as nothing."""
    total = 0
    for path in paths:
        with suppress(OSError):
            total += 0 if path.is_symlink() or path.is_dir() else path.stat().st_size
    return total


class ModelCache:
    """A note that cannot be written is left out."""

    def __init__(self, weight_file: Path) -> None:
        self.source = weight_file.resolve()
        self.folder = weights_folder() / _hash(self.source)
        self.page_prefix = self.folder.name[:PAGE_PREFIX]

    @classmethod
    def all(cls) -> Iterator["ModelCache"]:
        for note in weights_folder().glob("*/source"):
            with suppress(OSError, ValueError):
                cache = cls(Path(os.fsdecode(note.read_bytes())))
                cache.folder, cache.page_prefix = note.parent, note.parent.name[:PAGE_PREFIX]
                yield cache

    def create(self) -> None:
        """May raise `OSError`."""
        self._note("source", self.source)

    def mark_used(self, create: bool) -> None:
        """Without `create`, only if there is a folder, so that a look at a file leaves nothing."""
        with suppress(OSError):
            if create:
                self.create()
            (self.folder / "used").touch()

    @property
    def last_used(self) -> float | None:
        with suppress(OSError):
            return (self.folder / "used").stat().st_mtime
        return None

    def mark_as_drafter(self, only: bool) -> None:
        with suppress(OSError):
            if only:
                self.create()
                (self.folder / "drafter").touch()
            else:
                (self.folder / "drafter").unlink()

    @property
    def only_drafts(self) -> bool:
        return os.path.exists(self.folder / "drafter")  # noqa: PTH110 (never raises)

    def note_lack(self, name: str) -> None:
        with suppress(OSError):
            self.create()
            (self.folder / f"lacks-{name}").touch()

    def lacks(self, name: str) -> bool:
        return os.path.exists(self.folder / f"lacks-{name}")  # noqa: PTH110 (never raises)

    def note_pages(self, folder: Path) -> None:
        with suppress(OSError):
            self.create()
            self._note(f"pages-{_hash(folder)}", folder)

    def files(self) -> list[Path]:
        """All that is cached of this weight file, its K/V pages included."""
        found = [] if self.folder.is_symlink() else sorted(self.folder.glob("*"))
        page = re.compile(rf"{re.escape(self.page_prefix)}[0-9a-f]{{32}}(-[0-9]+)?\.kv")
        for note in self.folder.glob("pages-*"):
            with suppress(OSError, ValueError):
                pages = Path(os.fsdecode(note.read_bytes())).iterdir()
                found += [path for path in pages if page.fullmatch(path.name)]
        return found

    def _note(self, name: str, path: Path) -> None:
        if not (self.folder / name).exists():
            with replacing(self.folder / name) as temporary:
                temporary.write_bytes(os.fsencode(path))
