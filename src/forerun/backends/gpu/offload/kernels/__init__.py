"""Kernels that repeat the CPU backend's arithmetic.

Integer sums are exact in any order. Each float operation is the one that `backends/cpu/kernels` makes, in its
order. A *member* is one choice of one row, `row * used + place`, and an expert's members are its *group*.
"""
