"""The kernels of `LoopOps`. Unless they say otherwise, a program takes one sequence.

`backends/reference/loop` says the same in NumPy, and is the easier to read first.
"""
