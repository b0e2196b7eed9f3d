"""A project's own instructions for coding assistants, from its `AGENTS.md` files."""

import os
from collections.abc import Callable
from pathlib import Path

from forerun.agent.workspace import ToolError, Workspace

FILE_NAME = "AGENTS.md"


def _repository(folder: Path) -> Path:
    """The top of the Git checkout that holds `folder`, or else `folder`."""
    return next((each for each in (folder, *folder.parents) if os.path.lexists(each / ".git")), folder)


class ProjectInstructions:
    """Each file is given once. `limit` is the most characters that one call returns."""

    def __init__(self, root: Path, limit: int, note: Callable[[str], None]) -> None:
        self._root, self._limit, self._note = root, limit, note
        self._repository = Workspace(_repository(root))  # a link must not lead the model to other files
        self._seen: set[Path] = set()

    def for_folder(self, folder: Path) -> str:
        """Those not yet given that apply there. The nearest comes last, and has first claim on the room."""
        passages, room = [], self._limit
        for each in (folder, *folder.parents):
            file = each / FILE_NAME
            if file in self._seen or not each.is_relative_to(self._repository.root):
                continue
            self._seen.add(file)
            name = os.path.relpath(file, self._root)
            if text := self._read(file, name):
                cut = f": only {room} of its {len(text)} characters fit (--ctx)" if len(text) > room else ""
                self._note(f"following {name}{cut}")
                passages.append(f"Follow these instructions from {name}:\n{text[:room]}" if room else "")
                room = max(0, room - len(text))
        return "\n\n".join(filter(None, reversed(passages)))

    def _read(self, file: Path, name: str) -> str:
        if not os.path.lexists(file):
            return ""
        try:
            return self._repository.text(self._repository.locate(str(file))).strip()
        except (ToolError, OSError) as problem:
            self._note(f"note: {name} is left out: {problem}")
            return ""
