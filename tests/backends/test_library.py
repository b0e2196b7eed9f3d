"""Compiling kernels, and their cache."""

import threading

import psutil
import pytest

from forerun.backends.cpu import compilers, isa, library
from forerun.contracts.errors import BackendError
from tests.support.serving import eventually

NAME = "rowwise.add"


@pytest.fixture(scope="module")
def code():
    kernels = library.library_for(isa.choose())
    kernels.require([NAME])
    return library.checksummed.read(kernels._path(NAME), 1 << 20)


@pytest.fixture
def compiled(code, tmp_path, monkeypatch):
    """The names that a stand-in for the compiler gets. It holds each back until `go` is set."""

    class Names(list):
        go = threading.Event()

    class Compiler:
        def __init__(self, *_):
            pass

        def compile(self, name):
            names.go.wait()
            names.append(name)
            return code

    names = Names()
    monkeypatch.setattr(library, "cache_folder", lambda: tmp_path)
    monkeypatch.setattr(compilers, "_Compiler", Compiler)
    return names


def test_damaged_and_stale_kernels_are_compiled_again(compiled, tmp_path, monkeypatch):
    def compilations():
        assert library.Library(isa.choose()).address(NAME)
        return len(compiled)

    compiled.go.set()
    assert (compilations(), compilations()) == (1, 1)
    [file] = tmp_path.glob("kernels/*")
    data = bytearray(file.read_bytes())
    data[-500] ^= 4
    file.write_bytes(data)
    assert (compilations(), compilations()) == (2, 2)
    monkeypatch.setattr(library, "_source_digest", lambda: "edited")
    assert compilations() == 3


def test_a_prepared_kernel_is_compiled_once_and_cached_with_nobody_waiting(compiled, tmp_path):
    kernels = library.Library(isa.choose())
    kernels.prepare([NAME])
    kernels.prepare([NAME])
    assert not compiled
    compiled.go.set()
    eventually(lambda: [*tmp_path.glob("kernels/*.kernel")])
    assert kernels.address(NAME)
    assert compiled == [NAME]


def test_a_failed_compiler_is_replaced_and_an_idle_one_ends(tmp_path, monkeypatch):
    monkeypatch.setattr(library, "cache_folder", lambda: tmp_path)
    monkeypatch.setattr(compilers, "IDLE_SECONDS", 0.1)
    before, kernels = {*psutil.Process().children()}, library.Library(isa.choose())
    with pytest.raises(BackendError, match=r"kernel rowwise\.missing failed: AttributeError"):
        kernels.require(["rowwise.missing", NAME])
    assert kernels.address(NAME)
    eventually(lambda: {*psutil.Process().children()} <= before)
