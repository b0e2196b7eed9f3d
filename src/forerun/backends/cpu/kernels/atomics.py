"""Words that threads share, and waiting for them."""

from llvmlite.ir import VoidType
from numba import types

from forerun.backends.cpu.isa import IS_ARM, IS_X86
from forerun.backends.cpu.kernels import ir
from forerun.backends.cpu.kernels.ir import I32, Value
from forerun.backends.cpu.kernels.language import generated
from forerun.backends.cpu.kernels.vectors import index


@generated(index, None)
def peek(word: Value) -> Value:
    return Value(ir.builder().load_atomic(word.llvm, "seq_cst", 8))


@generated(index, None, index)
def fetch_add(word: Value, amount: Value) -> Value:
    """Returns the old value."""
    return Value(ir.builder().atomic_rmw("add", word.llvm, amount.llvm, "seq_cst"))


@generated(types.void)
def pause() -> None:
    if IS_X86:
        ir.call("llvm.x86.sse2.pause", VoidType())
    elif IS_ARM:
        ir.call("llvm.aarch64.isb", VoidType(), ir.like(15, I32))
