"""Compiled kernels: built by Numba in a child process, cached as object code, and linked into this one.

A warm start therefore never imports Numba, and a crash in the compiler is an error rather than the end.
"""

import base64
import contextlib
import functools
import os
import queue
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm
import xxhash

from forerun.backends.cpu.isa import Isa
from forerun.contracts.errors import BackendError
from forerun.contracts.progress import Progress
from forerun.util import checksummed
from forerun.util.files import cache_folder

_PACKAGE = Path(__file__).parents[2]
_MAX_OBJECT_BYTES = 64 << 20
_MAX_COMPILERS = 4


def symbol(name: str) -> str:
    return "forerun_" + name.replace(".", "_")


def target_machine(isa: Isa) -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.initialize_native_asmparser()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    return target.create_target_machine(isa.cpu, isa.features, opt=3, codemodel="jitdefault", jit=True)


@functools.cache
def _source_digest() -> str:
    """Covers every file whose text can reach a kernel."""
    cpu = _PACKAGE / "backends" / "cpu"
    files = sorted([*(cpu / "kernels").glob("*.py"), *(cpu / "latent").glob("*.py")])
    files += [cpu / f"{name}.py" for name in ("calls", "isa", "layout", "memory", "library")]
    files += [_PACKAGE / "contracts" / f"{name}.py" for name in ("batch", "latent", "ops", "sampling")]
    files += [_PACKAGE / "weights" / "quant.py"]
    return xxhash.xxh3_128_hexdigest(b"".join(file.read_bytes() for file in files))


class Library:
    """The kernels of one instruction set. Their code stays mapped for the life of the process."""

    def __init__(self, isa: Isa) -> None:
        self._isa = isa
        self._addresses: dict[str, int] = {}
        self._lock = threading.Lock()
        self._linker = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target_machine(isa))

    def address(self, name: str) -> int:
        if name not in self._addresses:
            self.require([name])
        return self._addresses[name]

    def require(self, names: Iterable[str], processes: int = 1, progress: Progress | None = None) -> None:
        """Link these kernels, compiling those that the cache lacks."""
        with self._lock:
            missing = []
            for name in dict.fromkeys(names):
                if name in self._addresses:
                    continue
                code = checksummed.read(self._path(name), _MAX_OBJECT_BYTES)
                if code is None:
                    missing.append(name)
                else:
                    self._link(name, code)
            if not missing:
                return
            if progress:
                progress("Compiling kernels", 0, len(missing))
            for done, (name, code) in enumerate(_compile(self._isa, missing, processes), 1):
                checksummed.write(self._path(name), code)
                self._link(name, code)
                if progress:
                    progress("Compiling kernels", done, len(missing))

    def _path(self, name: str) -> Path:
        key = repr((_source_digest(), self._isa, llvm.get_process_triple(), llvmlite.__version__))
        return cache_folder() / "kernels" / f"{name}-{xxhash.xxh3_64_hexdigest(key.encode())}.kernel"

    def _link(self, name: str, code: bytes) -> None:
        self._linker.add_object_file(llvm.ObjectFileRef.from_data(code))
        self._linker.finalize_object()
        self._addresses[name] = self._linker.get_function_address(symbol(name))


@functools.cache
def library_for(isa: Isa) -> Library:
    return Library(isa)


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
            "PYTHONPATH": os.pathsep.join([str(_PACKAGE.parent), *filter(None, sys.path)]),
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


def _compile(isa: Isa, names: list[str], processes: int) -> Iterator[tuple[str, bytes]]:
    count = min(processes, len(names), _MAX_COMPILERS)
    idle: queue.SimpleQueue[_Compiler] = queue.SimpleQueue()

    def compile_one(name: str) -> tuple[str, bytes]:
        compiler = idle.get()
        try:
            return name, compiler.compile(name)
        finally:
            idle.put(compiler)

    with ThreadPoolExecutor(count) as pool, contextlib.ExitStack() as stack:
        for _ in range(count):
            idle.put(_Compiler(isa, stack))
        yield from pool.map(compile_one, names)
