"""Runs a shell command, within limits on its time and on the output that is kept."""

import os
import shutil
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from forerun.agent.workspace import ToolError
from forerun.util.processes import process_tree

COMMAND_SECONDS = 120


def _find_bash() -> str | None:
    """Models write for it. On Windows it is Git's: the one on the PATH there starts a Linux of its own."""
    if sys.platform != "win32":
        return shutil.which("bash")
    gits = (Path(folder) for folder in os.get_exec_path() if Path(folder, "git.exe").is_file())
    shells = (git.parent / "bin" / "bash.exe" for git in gits if git.is_absolute())
    return next((str(shell) for shell in shells if shell.is_file()), None)


_BASH = _find_bash()
_USES_CMD = sys.platform == "win32" and not _BASH

SHELL_NAME = "Windows cmd.exe" if _USES_CMD else "shell"
"""For the model."""


def check_command(command: str) -> None:
    if not command.strip() or "\0" in command:
        raise ToolError("the command is empty, or holds a null character")
    if _USES_CMD and "\n" in command.strip():
        raise ToolError("cmd.exe would run only the first line; join the commands with &&")


class _Output:
    """The start and the end of what a command prints."""

    def __init__(self, limit: int) -> None:
        self._half = limit // 2
        self._kept = bytearray()
        self._dropped = 0

    def collect(self, descriptor: int) -> None:
        with open(descriptor, "rb", buffering=0) as pipe:
            while piece := pipe.read(1 << 16):
                self._kept += piece
                excess = max(0, len(self._kept) - 2 * self._half)
                del self._kept[self._half : self._half + excess]
                self._dropped += excess

    def __str__(self) -> str:
        gap = f"\n[{self._dropped} bytes left out]\n".encode() if self._dropped else b""
        text = (self._kept[: self._half] + gap + self._kept[self._half :]).decode(errors="replace")
        return text.replace(os.linesep, "\n")


def run_command(command: str, folder: Path, limit: int) -> str:
    """Its output and how it ended. Whatever it leaves running is stopped."""
    output, (reading, writing) = _Output(limit), os.pipe()
    reader = threading.Thread(target=output.collect, args=(reading,), daemon=True)
    reader.start()
    with ExitStack() as stack:
        try:
            line = [_BASH, "-c", command] if _BASH else command.strip()
            streams = {"stdin": subprocess.DEVNULL, "stdout": writing, "stderr": writing}
            process = stack.enter_context(process_tree(line, shell=not _BASH, cwd=folder, **streams))
        finally:
            os.close(writing)
        ending = _wait(process)
    reader.join(1)  # a daemon that left the group may hold the pipe open
    return f"{str(output).rstrip()}\n{ending}".lstrip("\n")


def _wait(process: subprocess.Popen[bytes]) -> str:
    deadline = time.monotonic() + COMMAND_SECONDS
    while time.monotonic() < deadline:
        with suppress(subprocess.TimeoutExpired):
            return f"[exit status {process.wait(0.1)}]"  # on Windows, Ctrl-C cannot interrupt a wait
    return f"[stopped after {COMMAND_SECONDS} seconds]"
