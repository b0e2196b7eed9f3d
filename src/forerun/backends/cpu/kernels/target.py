"""The instruction set that this process compiles for."""

from forerun.backends.cpu import isa

ISA = isa.choose()
