"""Numba, cut down to what turns a kernel into LLVM's language, because a model's first start waits for it.

`Pipeline` uses Numba's interface for custom compilers. The rest relies on its private parts.
"""

import importlib
from typing import Any

import llvmlite.binding as llvm
from numba import types
from numba.core import codegen, compiler, compiler_machinery, cpu, typed_passes, typing, untyped_passes
from numba.core.registry import CPUDispatcher


class Pipeline(compiler.CompilerBase):
    """Kernels have no closures, exceptions, arrays or counted references, so most passes have no work."""

    def define_pipelines(self) -> list[Any]:
        passes = compiler_machinery.PassManager("kernel")
        for each in (
            untyped_passes.TranslateByteCode,
            untyped_passes.FixupArgs,
            untyped_passes.IRProcessing,
            untyped_passes.GenericRewrites,
            untyped_passes.ReconstructSSA,
            typed_passes.NopythonTypeInference,
            typed_passes.PreLowerStripPhis,
            typed_passes.AnnotateTypes,
            typed_passes.NativeLowering,
            typed_passes.NoPythonBackend,
        ):
            passes.add_pass(each)
        passes.finalize()
        return [passes]


def cut_down() -> None:
    """Call this before anything is compiled. Numba is then of no other use in this process."""
    _know_only_scalars()
    _stop_at_llvm()
    template_for = CPUDispatcher.get_call_template  # would compile a helper again for each constant argument
    CPUDispatcher.get_call_template = lambda helper, arguments, keywords: template_for(
        helper, tuple(map(types.unliteral, arguments)), keywords
    )


def _nothing(*_: object) -> None:
    pass


def _know_only_scalars() -> None:
    """Numba would load its versions of NumPy, strings and containers, and try them for every operator."""
    for name in "builtins", "iterators", "numbers", "rangeobj", "tupleobj":
        importlib.import_module(f"numba.cpython.{name}")
    cpu.CPUContext.load_additional_registries = typing.Context.load_additional_registries = _nothing
    cpu.CPUContext.post_lowering = _nothing  # links the runtime that allocates


def _stop_at_llvm() -> None:
    """Numba would link and optimise each helper, and make machine code of it that is never run."""

    def add_ir_module(library: Any, module: Any) -> None:
        vars(library).setdefault("parts", []).append(llvm.parse_assembly(str(module)))

    codegen.JITCodeLibrary.add_ir_module = add_ir_module
    codegen.JITCodeLibrary.finalize = codegen.JITCPUCodegen.set_env = _nothing
    codegen.JITCodeLibrary.get_pointer_to_function = lambda library, _name: id(library)  # tells them apart


def linked(function: Any) -> Any:
    """One LLVM module with a `cfunc` and all that it calls."""
    libraries = [function._library]
    for library in libraries:
        libraries += [each for each in dict.fromkeys(library._linking_libraries) if each not in libraries]
    first, *others = (part for library in libraries for part in vars(library).get("parts", []))
    module = first.clone()
    for other in others:
        module.link_in(other, preserve=True)
    module.verify()
    return module
