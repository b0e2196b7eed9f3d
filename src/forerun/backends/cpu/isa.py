"""The instruction sets that kernels are compiled for.

Kernels are written for 16 lanes on every path, and LLVM splits a vector where registers are narrower. A
path only chooses the int8 dot product and how many rows fit in registers, never the order of a sum.
"""

import ctypes
import os
import platform
from dataclasses import dataclass, replace

import llvmlite.binding as llvm

from forerun.backends.cpu.topology import sysctl_number
from forerun.contracts.errors import BackendError


@dataclass(frozen=True)
class Isa:
    name: str
    needs: tuple[str, ...]
    """LLVM's names for the CPU features that this path uses."""
    together: tuple[int, int]
    """Of a product's rows, and of a tile's halves, how many have their integer sums in registers at once."""
    float_rows: int
    """Rows that do so with float weights, which need fewer registers beside the sums."""
    queries: int
    """Queries that share one pass over a page of keys or values."""
    span: int
    """Vectors of such a page that are in registers at a time."""
    streams: int = 2
    """Runs of memory that a matrix is dealt to; see `_streams`."""
    cpu: str = ""
    features: str = ""

    @property
    def portable(self) -> bool:
        """Whether kernels must do without fused multiply-add and half-float conversions."""
        return not self.needs


_AVX2 = ("avx2", "fma", "f16c")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512vnni")
_AMX = ("amx-tile", "amx-int8")
_ARM = ("neon", "dotprod")
PATHS = (
    Isa("amx", (*_AVX512, *_AMX), (8, 2), 8, 6, 4),
    Isa("avx512-vnni", _AVX512, (8, 2), 8, 6, 4),
    Isa("avx-vnni", (*_AVX2, "avxvnni"), (4, 1), 6, 6, 1),
    Isa("avx2", _AVX2, (4, 1), 6, 6, 1),
    Isa("arm-i8mm", (*_ARM, "i8mm"), (4, 1), 4, 3, 2),
    Isa("arm-dot", _ARM, (4, 1), 4, 3, 2),
    Isa("portable", (), (2, 1), 2, 2, 1),
)

IS_X86 = platform.machine().lower() in ("x86_64", "amd64")
IS_ARM = platform.machine().lower() in ("aarch64", "arm64")


def _host_features() -> set[str]:
    try:
        features = {name for name, present in llvm.get_host_cpu_features().items() if present}
    except RuntimeError:  # LLVM cannot list them on every system
        features = set()
    return features | _arm_features() if IS_ARM else features


def _amx_permitted() -> bool:
    """Linux lets a process use AMX once it has asked. Old kernels and some sandboxes refuse."""
    if platform.system() != "Linux":
        return False
    arch_prctl, request_permission, tile_data = map(ctypes.c_long, (158, 0x1023, 18))
    return bool(ctypes.CDLL(None).syscall(arch_prctl, request_permission, tile_data) == 0)


def _arm_features() -> set[str]:
    """Ask the system: LLVM's list leaves these out on some systems and in some versions."""
    dotprod = i8mm = 0
    if platform.system() == "Darwin":
        dotprod, i8mm = 1, sysctl_number("hw.optional.arm.FEAT_I8MM")
    elif platform.system() == "Linux":
        getauxval = ctypes.CDLL(None).getauxval
        at_hwcap, asimddp_bit, at_hwcap2, i8mm_bit = 16, 1 << 20, 26, 1 << 13
        dotprod, i8mm = getauxval(at_hwcap) & asimddp_bit, getauxval(at_hwcap2) & i8mm_bit
    return {*(_ARM if dotprod else ()), *(("i8mm",) if i8mm else ())}


def _streams(features: set[str]) -> int:
    """Intel's Ice Lake reads eight runs at once fastest, and AMD's Zen 5 two. Only AMD has SSE4a."""
    chosen = os.environ.get("FORERUN_CPU_STREAMS") or ("8" if IS_X86 and "sse4a" not in features else "2")
    if chosen not in ("2", "4", "8"):
        raise BackendError(f"FORERUN_CPU_STREAMS must be 2, 4 or 8, not {chosen!r}")
    return int(chosen)


def supported() -> list[Isa]:
    """The paths that this CPU can run, fastest first, each limited to its own features."""
    features = _host_features()
    if features.issuperset(_AMX) and not _amx_permitted():
        features = features.difference(_AMX)
    usable = [path for path in PATHS if features.issuperset(path.needs)]
    cpu = "x86-64" if IS_X86 else "generic"
    return [
        replace(path, streams=_streams(features), cpu=cpu, features=",".join(f"+{n}" for n in path.needs))
        for path in usable
    ]


def choose(name: str | None = None) -> Isa:
    """The named path, or the one in `FORERUN_CPU_PATH`, or the fastest."""
    paths = supported()
    name = name or os.environ.get("FORERUN_CPU_PATH") or paths[0].name
    for path in paths:
        if path.name == name:
            return path
    names = ", ".join(path.name for path in paths)
    raise BackendError(f"FORERUN_CPU_PATH is {name!r}, but this CPU can run only: {names}")
