"""The compiler process. Reads kernel names, a line each, and answers each with its object code in base64.

A name is `module.kernel`, or `module.factory.TYPE` for a kernel that depends on a weight type. Modules
of another folder than this one are `folder_module`.
"""

import base64
import gc
import importlib
import signal
import sys

import llvmlite.binding as llvm

from forerun.backends.cpu.kernels import frontend
from forerun.backends.cpu.kernels.target import ISA
from forerun.backends.cpu.library import symbol, target_machine


def compile_kernel(name: str) -> bytes:
    """Numba turns the kernel into LLVM's language; we optimise it whole, and keep only the entry point."""
    module_name, attribute, *kind = name.split(".")
    module_path = module_name.replace("_", ".") if "_" in module_name else f"kernels.{module_name}"
    declared = getattr(importlib.import_module(f"forerun.backends.cpu.{module_path}"), attribute)
    function = (declared(*kind) if kind else declared)()
    module = frontend.linked(function)
    for definition in (*module.functions, *module.global_variables):
        if definition.name == function.native_name:
            definition.name = symbol(name)
        elif not definition.is_declaration and not definition.name.startswith("llvm."):
            definition.linkage = "internal"
    machine = target_machine(ISA)
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_unrolling = options.slp_vectorization = False  # the kernels say what they want of both
    options.loop_vectorization = True
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    needed = [f.name for f in module.functions if f.is_declaration and not f.name.startswith("llvm.")]
    if needed:
        raise RuntimeError(f"{name} is not self-contained: it needs {', '.join(needed)}")
    return bytes(machine.emit_object(module))


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides, and kills us
    gc.disable()  # nearly all that a compilation makes stays alive, so it is looked through only once
    frontend.cut_down()
    gc.freeze()
    for done, line in enumerate(sys.stdin, 1):
        print(base64.b64encode(compile_kernel(line.strip())).decode(), flush=True)
        if done % 16 == 0:  # more than a first start needs
            gc.collect()
            gc.freeze()
