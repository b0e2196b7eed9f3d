"""Runs a shell command, within limits on its time and on the output that is kept."""

import contextlib
import os
import shutil
import signal
import subprocess
import threading
from pathlib import Path

COMMAND_SECONDS = 120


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
        return (self._kept[: self._half] + gap + self._kept[self._half :]).decode(errors="replace")


def run_command(command: str, folder: Path, limit: int) -> str:
    """Its output and how it ended. Whatever it leaves running is stopped."""
    output, (reading, writing) = _Output(limit), os.pipe()
    reader = threading.Thread(target=output.collect, args=(reading,), daemon=True)
    reader.start()
    try:
        process = subprocess.Popen(
            command,
            shell=True,
            executable=shutil.which("bash") if os.name == "posix" else None,  # models write for it
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stdout=writing,
            stderr=writing,
            start_new_session=True,
        )
    finally:
        os.close(writing)
    try:
        ending = f"[exit status {process.wait(COMMAND_SECONDS)}]"
    except subprocess.TimeoutExpired:
        ending = f"[stopped after {COMMAND_SECONDS} seconds]"
    finally:
        with contextlib.suppress(OSError, AttributeError):  # it has ended; or Windows, which has no groups
            os.killpg(process.pid, signal.SIGKILL)
        process.kill()
        process.wait()
    reader.join(1)  # a daemon that left the group may hold the pipe open
    return f"{str(output).rstrip()}\n{ending}".lstrip("\n")
