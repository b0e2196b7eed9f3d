"""The Triton kernels, and the records that they take as arguments.

A record's `Fixed` fields are compile-time constants. Its `Pointer` fields hold a `memory.Place` while a step
is recorded, and a torch tensor at launch. Kernels never assign a record to a name, which would unfix them.
Nor do they give one that holds a string to `len` or `is`, which Triton cannot compile.

No kernel contracts floating-point operations, so an expression has the same bits wherever it is inlined.
"""
