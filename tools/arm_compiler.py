"""The kernel compiler, run on another CPU for Arm Linux. `test_arm.sh` uses it: emulated, LLVM is slow."""

import os
import runpy
from dataclasses import replace

import llvmlite.binding as llvm

from forerun.backends.cpu import isa, library

TRIPLE = "aarch64-unknown-linux-gnu"


def main() -> None:
    del os.environ["NUMBA_CPU_NAME"], os.environ["NUMBA_CPU_FEATURES"]  # Numba has to start on this CPU
    path = next(each for each in isa.PATHS if each.name == os.environ["FORERUN_CPU_PATH"])
    path = replace(path, streams=int(os.environ["FORERUN_CPU_STREAMS"]))
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple(TRIPLE).create_target_machine(
        "generic", ",".join(f"+{name}" for name in path.needs), opt=3, codemodel="jitdefault", jit=True
    )
    isa.IS_ARM, isa.IS_X86, isa.choose, library.target_machine = True, False, lambda: path, lambda _: machine

    from forerun.backends.cpu.kernels import frontend

    def linked(function: object, native=frontend.linked) -> object:
        module = native(function)
        module.triple, module.data_layout = TRIPLE, str(machine.target_data)
        return module

    frontend.linked = linked
    runpy.run_module("forerun.backends.cpu.kernels", run_name="__main__")


if __name__ == "__main__":
    main()
