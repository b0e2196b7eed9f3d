"""Runs the real `forerun` command: through pipes, or on a pseudo-terminal."""

import json
import os
import select
import subprocess
import sys
import time

import pytest

PATIENCE = 180
"""Seconds. The first command may have to compile the kernels."""


def command_line(*arguments):
    return [sys.executable, "-m", "forerun", *(a if isinstance(a, bytes) else str(a) for a in arguments)]


def forerun(*arguments, stdin=b"", env=None, cwd=None):
    """The finished process, with its output as text whose line endings are untouched."""
    done = subprocess.run(
        command_line(*arguments),
        input=stdin,
        capture_output=True,
        env=os.environ | (env or {}),
        cwd=cwd,
        timeout=PATIENCE,
    )
    done.stdout, done.stderr = done.stdout.decode(), done.stderr.decode()
    return done


def records(*arguments, **options):
    done = forerun(*arguments, "--json", **options)
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


def refusal(*arguments, **options):
    """The message of a command that must fail with just one line."""
    done = forerun(*arguments, **options)
    assert done.returncode in (1, 2), done
    assert done.stdout == ""
    assert done.stderr.startswith("error: "), done.stderr
    assert done.stderr.count("\n") == 1, done.stderr
    return done.stderr


class Terminal:
    """The command on a terminal of its own, where Ctrl-C is a key that raises a signal."""

    def __init__(self, *arguments, env=None):
        if sys.platform == "win32":
            pytest.skip("Windows has no POSIX pseudo-terminals")
        self.keyboard, device = os.openpty()
        own_terminal = (
            "import os, signal, sys; signal.signal(signal.SIGINT, signal.SIG_DFL); "
            "os.login_tty(os.dup(0)); os.execv(sys.argv[1], sys.argv[1:])"
        )
        self.process = subprocess.Popen(
            [sys.executable, "-c", own_terminal, *command_line(*arguments)],
            stdin=device,
            env=os.environ | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"} | (env or {}),
        )
        os.close(device)
        self.unread = b""

    def type(self, keys):
        os.write(self.keyboard, keys.encode())

    def until(self, text):
        """What appears up to and including `text`; with None, up to the end."""
        deadline = time.monotonic() + PATIENCE
        while text is None or text.encode() not in self.unread:
            ready, _, _ = select.select([self.keyboard], [], [], max(0, deadline - time.monotonic()))
            assert ready, f"no {text!r} in {self.unread[-500:]!r}"
            try:
                more = os.read(self.keyboard, 65536)
            except OSError:
                more = b""
            if not more:
                assert text is None, f"ended without {text!r}: {self.unread[-500:]!r}"
                return self.unread.decode(errors="replace")
            self.unread += more
        before, found, self.unread = self.unread.partition(text.encode())
        return (before + found).decode(errors="replace")

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.process.kill()
        self.process.wait()
        os.close(self.keyboard)
