"""Arithmetic on `Rows.paths`, and the tasks of the kernels that keep a path."""

from typing import Any

from forerun.backends.cpu.calls import Ints, Kept
from forerun.backends.cpu.kernels.language import helper
from forerun.backends.cpu.kernels.vectors import row

SHARES = 8
"""Tasks that move one path."""


@helper
def path_of(paths: Ints, number: int) -> int:
    return row(paths, number)[0] if paths.width else 0


@helper
def is_displaced(path: int) -> bool:
    """Whether the row lies in another cell than that of its position."""
    return path & (path + 1) != 0


@helper
def previous_draft(path: int, draft: int) -> int:
    """On the path, or -1 before its first."""
    draft -= 1
    while draft >= 0 and not path >> draft & 1:
        draft -= 1
    return draft


@helper
def last_draft(path: int) -> int:
    return previous_draft(path, 31)


@helper
def kept_path(kept: Kept, task: int) -> tuple[int, int, int]:
    """Its slot, the cell of draft 0, and the path, which is 0 if nothing has to move."""
    end = row(kept.ends, task // SHARES)[0]
    slot = first = path = 0
    if end >= 0 and is_displaced(path_of(kept.rows.paths, end)):
        slot, path = row(kept.rows.slots, end)[0], path_of(kept.rows.paths, end)
        first = row(kept.rows.cells, end)[0] - last_draft(path)
    return slot, first, path


@helper
def move_tasks(a: Any) -> int:
    tasks = a.kept.ends.length[0] * SHARES
    while tasks and not kept_path(a.kept, tasks - 1)[2]:
        tasks -= SHARES
    return tasks
