"""Compiled kernels: built by Numba in a child process, cached as object code, and linked into this one.

A warm start therefore never imports Numba, and a crash in the compiler is an error rather than the end.
"""

import functools
import os
import threading
from collections.abc import Iterable
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm
import xxhash

from forerun.backends.cpu.compilers import Compilers
from forerun.backends.cpu.isa import Isa
from forerun.contracts.progress import Progress
from forerun.util import checksummed
from forerun.util.files import cache_folder

_PACKAGE = Path(__file__).parents[2]
_MAX_OBJECT_BYTES = 64 << 20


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
    files += [cpu / f"{name}.py" for name in ("calls", "isa", "layout", "memory", "library", "compilers")]
    files += [_PACKAGE / "contracts" / f"{name}.py" for name in ("batch", "latent", "ops", "sampling")]
    files += [_PACKAGE / "weights" / "quant.py"]
    return xxhash.xxh3_128_hexdigest(b"".join(file.read_bytes() for file in files))


class Library:
    """The kernels of one instruction set. Their code stays mapped for the life of the process."""

    def __init__(self, isa: Isa) -> None:
        self._isa = isa
        self._addresses: dict[str, int] = {}
        self._compiling: dict[str, Future[bytes]] = {}
        self._compilers = Compilers(isa)
        self._lock = threading.Lock()
        self._linker = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target_machine(isa))

    def address(self, name: str) -> int:
        if name not in self._addresses:
            self.require([name])
        return self._addresses[name]

    def prepare(self, names: Iterable[str], processes: int = 1) -> dict[str, Future[bytes]]:
        """Link those of these kernels that are cached, and start to compile the others, in this order."""
        with self._lock:
            wanted = [name for name in dict.fromkeys(names) if name not in self._addresses]
            missing = {}
            for name in wanted:
                if name in self._compiling:
                    continue
                if code := checksummed.read(self._path(name), _MAX_OBJECT_BYTES):
                    self._link(name, code)
                else:
                    missing[name] = self._path(name)
            self._compiling |= self._compilers.submit(missing, processes)
            return {name: self._compiling[name] for name in wanted if name in self._compiling}

    def require(self, names: Iterable[str], processes: int = 1, progress: Progress | None = None) -> None:
        """Link these kernels, waiting for those that the cache lacks."""
        compiling = self.prepare(names, processes)
        for done, (name, code) in enumerate(compiling.items()):
            if progress:
                progress("Compiling kernels", done, len(compiling))
            wait([code])
            with self._lock:
                self._compiling.pop(name, None)  # so that one that failed is tried again
                if name not in self._addresses:
                    self._link(name, code.result())
        if progress and compiling:
            progress("Compiling kernels", len(compiling), len(compiling))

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


if hasattr(os, "register_at_fork"):  # a child has none of the compilers' threads
    os.register_at_fork(after_in_child=library_for.cache_clear)
