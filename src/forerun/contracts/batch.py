"""What a step is given. Each record holds NumPy arrays on the host and tensors inside a step."""

from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

T = TypeVar("T")

Tensor: TypeAlias = Any
"""A backend's `[rows, width]` float32 or int32 array, or `[rows]` int32. Opaque to models."""

Matrix: TypeAlias = Any
"""A backend's weights, from `Backend.matrix`. Opaque to models."""

PAGE = 64
"""Cells in a page of K/V."""

TREE_DRAFTS = 31
"""The most drafts in one sequence's tree: a bit of an int32 for each."""

MAX_TOP_LOGPROBS = 20
MAX_LOGIT_BIASES = 1024


class Rows(NamedTuple, Generic[T]):
    """The tokens of one forward pass, flat and ragged. All int32; a sequence's rows are adjacent."""

    tokens: T
    """`[rows]`"""
    positions: T
    """`[rows]`: the position that RoPE sees."""
    slots: T
    """`[rows]`: which sequence, as a row of `pages`."""
    cells: T
    """`[rows]`: where the row's K/V is stored: page `pages[slot, cell // PAGE]`, offset `cell % PAGE`."""
    kv_lens: T
    """`[rows]`: the row attends to its slot's positions below this. Causal rows have `position + 1`."""
    pages: T
    """`[slots, pages a sequence]`: the page table."""
    runs: T | tuple[()] = ()
    """`[slots, 7]`: each sequence's `Run`, for a model with recurrent layers."""
    window_pages: T | tuple[()] = ()
    """The page table of the layers that keep only a window, if their pages are apart from the others'."""
    paths: T | tuple[()] = ()
    """`[rows]`, if drafts may form trees. A draft has bit `i` set if its sequence's draft `i` is itself or an
    ancestor. Other rows have 0, and so may all the rows of a chain.

    Parents come before their children. Draft `i` is stored in cell `anchor + 1 + i`, and its position is
    `anchor` plus the bits in its path. Every op gives it the result that it would have in a chain of its
    ancestors. `Ops.keep_path` then leaves the state as that chain would have.
    """

    def for_window(self) -> "Rows[T]":
        """As those layers take them."""
        return self if isinstance(self.window_pages, tuple) else self._replace(pages=self.window_pages)


def drafts_on(path: int) -> list[int]:
    """The numbers of the drafts on one of `Rows.paths`, from the anchor down."""
    return [draft for draft in range(path.bit_length()) if path >> draft & 1]


class Run(NamedTuple):
    """One sequence's rows, as a recurrent layer takes them.

    The layer starts from state `source`, brings in the first `kept` rows of the log, and goes through the
    `sure` rows: that is the new state `target`. The rows after those are drafts. They change no state, and
    the log gets as many of them as it has room for.
    """

    first: int
    rows: int
    sure: int
    source: int
    """-1 at the start of a text, where the state is all zeros."""
    target: int
    log: int
    kept: int


class Delta(NamedTuple, Generic[T]):
    """The inputs of `Ops.delta_rule`, a row for each token."""

    queries: T
    keys: T
    values: T
    decays: T
    """`[rows, value heads]`, as are the strengths."""
    strengths: T


class Draws(NamedTuple, Generic[T]):
    """How to draw one token from each row of logits. `Ops.sample` gives the meanings."""

    keys: T
    """`[draws, 2]` int32: the noise key, from `sampling.noise_key(seed, position)`."""
    shaping: T
    """`[draws, 6]` float32: temperature, top-p, min-p, and the repeat, frequency and presence penalties."""
    counts: T
    """`[draws, 2]` int32: top-k (0 keeps all), and how many top logprobs (-1: no logprob at all)."""
    spans: T
    """`[draws, 6]` int32: where in `history` the row's path starts, its reply starts, and it ends; where in
    `biases` its own start and end; and a bit `i` for each token `i + 1` before the end that is on another
    branch of a tree, and does not count."""
    masks: T
    """`[draws, 2]` int32: where in `allowed` the row's mask starts and ends. An empty one allows all."""
    allowed: T
    """`[any]` int32: bit `token % 32` of a mask's word `token // 32` is set if the token may be drawn."""
    history: T
    """`[any]` int32: the token ids that penalties count."""
    biases: T
    """`[any]` float32, in pairs: a token id, and what is added to its logit."""


class Drawn(NamedTuple, Generic[T]):
    """The result of `Ops.sample`."""

    tokens: T
    """`[draws]` int32."""
    logprobs: T
    """`[draws, 1 + MAX_TOP_LOGPROBS]` float32: the drawn token's, then those of `top`, if asked for."""
    top: T
    """`[draws, MAX_TOP_LOGPROBS]` int32: the likeliest ids, best first. The rest is undefined."""
