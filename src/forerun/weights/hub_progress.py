"""Passes the hub library's progress to a `Progress`, or else draws it on a terminal's stderr."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from rich import progress as bars
from rich.console import Console
from tqdm import tqdm  # type: ignore[import-untyped, unused-ignore]

from forerun.contracts.progress import Progress


@contextmanager
def _own_bar(label: str) -> Iterator[Progress]:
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
        task = bar.add_task(label, total=None)
        yield lambda _, done, total: bar.update(task, completed=done, total=total)


def _reporter(label: str, size: int, progress: Progress) -> Any:
    class Reporter(tqdm):  # type: ignore[misc]
        def __init__(self, *_: object, initial: int = 0, **__: object) -> None:
            super().__init__(disable=True, initial=initial, total=size)

        def update(self, n: int = 1) -> None:
            self.n += n
            progress(label, min(self.n, size), size)

        def update_transfer(self, n: int = 1) -> None:
            """With this method, the library makes no second bar for the bytes on the wire."""

        def set_transfer_postfix_str(self, *_: object, **__: object) -> None:
            """That bar's rate is not shown either."""

    return Reporter


@contextmanager
def reporting(name: str, size: int, progress: Progress | None) -> Iterator[Any]:
    """Yield the `tqdm_class` for one file's download."""
    label = f"Downloading {name}"
    if progress:
        yield _reporter(label, size, progress)
    else:
        with _own_bar(label) as bar:
            yield _reporter(label, size, bar)
