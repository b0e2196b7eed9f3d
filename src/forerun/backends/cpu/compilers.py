"""Child processes that compile kernels while this one downloads and repacks."""

import atexit
import base64
import contextlib
import os
import subprocess
import sys
import tempfile
import threading
from collections import deque
from collections.abc import Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import NamedTuple

from forerun.backends.cpu.isa import Isa
from forerun.contracts.errors import BackendError
from forerun.util import checksummed

MAX_COMPILERS = 4
IDLE_SECONDS = 3.0
"""A compiler waits so long for more work, since starting one takes longer than most kernels do."""


class _Job(NamedTuple):
    name: str
    path: Path
    code: Future[bytes]


class Compilers:
    """Of one instruction set. Each has a thread, and both end when they are idle."""

    def __init__(self, isa: Isa) -> None:
        self._isa = isa
        self._jobs: deque[_Job] = deque()
        self._changed = threading.Condition()
        self._running = 0

    def submit(self, paths: Mapping[str, Path], processes: int) -> dict[str, Future[bytes]]:
        """Compile the named kernels before those that wait, and cache each one's object code at its path.

        A model's products are asked for last. If they were not compiled first, they would finish alone.
        """
        jobs = [_Job(name, path, Future()) for name, path in paths.items()]
        with self._changed:
            self._jobs.extendleft(reversed(jobs))
            while self._running < min(processes, len(self._jobs), MAX_COMPILERS):
                threading.Thread(target=self._work, name="kernel-compiler", daemon=True).start()
                self._running += 1
            self._changed.notify(len(jobs))
        return {job.name: job.code for job in jobs}

    def _next(self) -> _Job | None:
        with self._changed:
            if self._changed.wait_for(lambda: self._jobs, IDLE_SECONDS):
                return self._jobs.popleft()
            self._running -= 1
            return None

    def _work(self) -> None:
        compiler = None
        with contextlib.ExitStack() as stack:
            while job := self._next():
                try:
                    compiler = compiler or _Compiler(self._isa, stack)
                    code = compiler.compile(job.name)
                    checksummed.write(job.path, code)
                except Exception as error:
                    job.code.set_exception(error)
                    stack.close()
                    compiler = None
                else:
                    job.code.set_result(code)


class _Compiler:
    """One child process; see `kernels/__main__.py`."""

    def __init__(self, isa: Isa, stack: contextlib.ExitStack) -> None:
        environment = {key: value for key, value in os.environ.items() if not key.startswith("NUMBA_")}
        environment |= {
            "FORERUN_CPU_PATH": isa.name,
            "FORERUN_CPU_STREAMS": str(isa.streams),
            "NUMBA_CPU_NAME": isa.cpu,
            "NUMBA_CPU_FEATURES": isa.features,
            "NUMBA_OPT": "0",  # Numba's own machine code is never run
            "OPENBLAS_NUM_THREADS": "1",  # or NumPy would start threads that spin for a while
            "PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[3]), *filter(None, sys.path)]),
        }
        command = [sys.executable, "-P", "-m", "forerun.backends.cpu.kernels"]
        try:
            self._errors = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            pipe = subprocess.PIPE
            self._process = subprocess.Popen(
                command, stdin=pipe, stdout=pipe, stderr=self._errors, env=environment
            )
        except OSError as error:
            raise BackendError(f"cannot start the kernel compiler with {sys.executable}: {error}") from error
        stack.callback(self._process.communicate)
        stack.callback(self._process.kill)
        stack.callback(atexit.unregister, atexit.register(self._process.kill))

    def compile(self, name: str) -> bytes:
        assert self._process.stdin and self._process.stdout
        with contextlib.suppress(OSError):
            os.write(self._process.stdin.fileno(), f"{name}\n".encode())
        answer = self._process.stdout.readline()
        if answer.endswith(b"\n"):
            return base64.b64decode(answer)
        status = self._process.wait()
        self._errors.seek(0)
        lines = self._errors.read().decode(errors="replace").strip().splitlines() or [f"exit status {status}"]
        error = BackendError(f"compiling the CPU kernel {name} failed: {lines[-1]}")
        error.add_note("\n".join(lines))
        raise error
