"""The arguments of the kernels in this folder, in the manner of `cpu/calls.py`."""

from typing import NamedTuple

from forerun.backends.cpu.calls import Cells, Floats, HalfPointer, IntPointer, Ints

CELLS = 8
"""Cached rows that latent attention and the indexer take at a time."""


class HyperGates(NamedTuple):
    pre: Floats
    post: Floats
    carry: Floats
    logits: Floats
    rounds: int
    eps: float


class RopePairs(NamedTuple):
    out: Floats
    x: Floats
    cos_sin: Floats
    head_dim: int
    backwards: int


class Round(NamedTuple):
    out: Floats
    x: Floats
    columns: int


class RingMemory(NamedTuple):
    """`[states, size, row]`, of F32 or F16. Strides count 4-byte words. No ring at all has a span of 0."""

    states: IntPointer
    state_stride: int
    row_stride: int
    size: int
    span: int


class Recent(NamedTuple):
    """The tokens before each row: those of this step, and then a ring's."""

    runs: Ints
    slots: Ints
    cells: Ints
    latest: Ints
    """This step's rows, as the ring holds them."""
    ring: RingMemory


class PooledPages(NamedTuple):
    """`[pages, rows, row]` in F16. Strides count values. No pages at all have a row stride of 0."""

    data: HalfPointer
    page_stride: int
    row_stride: int
    ratio: int
    reach: int


class Pool(NamedTuple):
    out: Floats
    recent: Recent
    ratio: int


class StorePooled(NamedTuple):
    x: Floats
    pages: PooledPages
    rows: Cells


class Score(NamedTuple):
    scores: Floats
    queries: Floats
    weights: Floats
    pages: PooledPages
    rows: Cells
    kept: int


class Choose(NamedTuple):
    out: Ints
    scores: Floats
    kv_lens: Ints
    ratio: int


class LatentAttend(NamedTuple):
    out: Floats
    queries: Floats
    sinks: Floats
    recent: Recent
    pages: PooledPages
    chosen: Ints
    """Has width 0 when every pooled row is seen."""
    rows: Cells
    scale: float
