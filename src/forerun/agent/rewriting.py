"""Changes a file's contents and nothing else: its owner, mode, attributes and links stay."""

import os
import shutil
import sys
from pathlib import Path

from forerun.util.files import owner_only, replacing


def rewrite(path: Path, before: bytes, after: bytes) -> None:
    """Atomically, if a new file can take its place unnoticed; otherwise in place."""
    if path.stat().st_nlink > 1 or not _replace_with_copy(path, after):
        _overwrite(path, before, after)


class _UnlikeError(Exception):
    """The copy could not be given all that the file has."""


if sys.platform == "linux":

    def _properties(path: Path) -> tuple[object, ...]:
        status = path.stat()
        attributes = {name: os.getxattr(path, name) for name in os.listxattr(path)}
        return status.st_uid, status.st_gid, status.st_mode, attributes

    def _replace_with_copy(path: Path, contents: bytes) -> bool:
        status = path.stat()
        try:
            with replacing(path) as copy:
                with owner_only(copy) as file:
                    file.write(contents)
                os.chown(copy, status.st_uid, status.st_gid)
                shutil.copystat(path, copy)
                os.utime(copy)
                if _properties(copy) != _properties(path):
                    raise _UnlikeError
        except (_UnlikeError, OSError):  # another user's file, a closed folder, or a mount point
            return False
        return True

else:

    def _replace_with_copy(path: Path, contents: bytes) -> bool:
        """Python cannot read a file's access lists or attributes here, so it cannot copy them."""
        return False


def _overwrite(path: Path, before: bytes, after: bytes) -> None:
    """The old contents are put back if the disk fills up or the user interrupts."""
    try:
        _put(path, after)
    except BaseException:
        _put(path, before)
        raise


def _put(path: Path, contents: bytes) -> None:
    with path.open("r+b") as file:  # truncating first would give up the space that the old contents need
        file.write(contents)
        file.truncate()
        os.fsync(file.fileno())
