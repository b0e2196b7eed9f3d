"""The ops with which a device drafts, verifies and accepts by itself, so that the host can run a step behind.

The device keeps each sequence's text. The host starts a step before it knows how the last one ended, so its
*orders* hold only what stays true: settings, pages, and bounds. A step then goes:

1. In a drafter's program: `draft_rows`, the network, and `branch` for each depth.
2. In the model's: `grow_trees`, `lay_out`, the forward pass, `accept`, and `Ops.keep_path`.

`backends/reference/loop` is their specification.
"""

from typing import Generic, Literal, NamedTuple, Protocol

import numpy as np

from forerun.contracts.batch import TREE_DRAFTS, Drawn, Draws, Matrix, Rows, T, Tensor
from forerun.contracts.ops import Ops

NODES = TREE_DRAFTS + 1
"""The most rows of one sequence, and more than the depth of any draft."""

STOPS = 8
"""The stop tokens that the device looks for. Past any others it goes on for one step in vain."""

BEAM = 4
"""The guesses at one depth whose children a block drafter works out."""

CLASSES, CANDIDATES = 64, 16
"""A guess's children are the best `CANDIDATES` among the winners of each class of columns, modulo `CLASSES`.
That takes one pass over the logits, and loses the runner-up only if it is in the best one's class."""

TALLIES = 1 << 16
"""A drafter's penalties count tokens modulo this."""

VOTERS, LONGEST_MATCH, LEAST_REPLY_MATCH = 16, 24, 3
"""Lookup's voters are the best match in each class of places. In earlier replies, pairs match by chance."""

END = -1
"""Equals no token. It stands before each text, and after each earlier reply."""

HEAD = 8 + LONGEST_MATCH
"""The words before a text: its `Cursor`, and then `END`s."""

# Logistic regressions, fitted by tools/tune_speculation.py.
HINT = (-4.06, 1.35, 3.13, 0.66)
"""For the winner of lookup's vote, on: 1; the log of its longest match; its share of the weights, which are
the matches' lengths cubed; and the log of its weight over that longest match's."""

BLEND = (0.6, 0.48, 0.7)
"""For that token beside a network's guesses, on: 1; its log odds by the network; and those by `HINT`."""

WORTH_UNITS = 1 << 14
"""Rows are shared out by worths in these fractions of a token."""

LEAST_CHANCE = 1e-3
"""Log odds are taken of chances at least this far from 0 and from 1."""


class Cursor(NamedTuple):
    """How far a sequence has come."""

    length: int
    """With the anchor."""
    kept: int = 0
    """The guesses that the last step accepted."""
    draw: int = 0
    """Which of that step's draws gave the anchor."""
    ended: int = 0
    """1 after a stop token, or at its longest. It then gets no more rows."""
    depth: int = 0
    """Of what a drafter has guessed since."""


class Memory(NamedTuple, Generic[T]):
    """What the device keeps between programs: `Backend.constant`s, which these ops alone may change."""

    texts: T
    """`[any]` int32: `HEAD` ends and earlier replies, and then a *line* for each sequence: `HEAD` words, its
    text, and room for `NODES` more."""
    tallies: T
    """`[lines, TALLIES]` int32: 1 for a token of the prompt, plus 2 for each time that it is in the reply."""
    tokens: T
    """`[lines * NODES * BEAM, CANDIDATES]` int32: the children of each guess in the beam at each depth."""
    chances: T
    beams: T
    """Each child's place in the next depth's beam, or -1."""
    survivals: T
    """`[lines, BEAM]`: of the latest beam."""

    @staticmethod
    def blank(words: int, lines: int) -> "Memory[np.ndarray]":
        children = lines * NODES * BEAM, CANDIDATES
        return Memory(
            np.full(words, END, np.int32),
            np.zeros((lines, TALLIES), np.int32),
            np.zeros(children, np.int32),
            np.zeros(children, np.float32),
            np.zeros(children, np.int32),
            np.zeros((lines, BEAM), np.float32),
        )


class Order(NamedTuple):
    """What a step is told of one sequence. Its `STOPS` stop tokens follow, padded with `END`."""

    line: int
    text: int
    """Where its first token is in `Memory.texts`."""
    prompt_length: int
    longest: int
    seed_low: int
    """The halves of `sampling.seed_key`."""
    seed_high: int
    top_k: int
    logprobs: int
    penalised: int
    branches: int
    most: int
    """Guesses."""
    looks_up: int
    cells: int
    """For which it has pages."""
    first: int
    """For a draft model: the tokens that it has read."""
    biases_start: int
    biases_end: int
    history: int
    """Where in `Draws.history` its text goes, if it is penalised."""
    # The rest is the same in all of a step's orders.
    replies: int
    """The words of earlier replies that lookup reads."""
    spare: int
    """Rows for guesses, of all sequences together."""
    host_rows: int
    """These rows, draws and slots come first, and are the host's own."""
    host_draws: int
    host_slots: int


class Rates(NamedTuple):
    """The part of an order that is floats. The first six are a line of `Draws.shaping`."""

    temperature: float
    top_p: float
    min_p: float
    repeat: float
    frequency: float
    presence: float
    shift: float
    """With the slope, it corrects the log odds of the network's guesses."""
    slope: float
    hint_shift: float
    hint_slope: float
    least: float
    """A tree stops growing below this chance of being accepted."""
    floor: float
    """A guess below this one gets no row."""
    deeper: float
    """A chain of guesses goes on while some sequence's has this chance."""


class Orders(NamedTuple, Generic[T]):
    counts: T
    """`[sequences, fields of Order + STOPS]` int32."""
    rates: T
    """`[sequences, fields of Rates]`"""

    @staticmethod
    def blank(sequences: int) -> "Orders[np.ndarray]":
        counts = np.zeros((sequences, len(Order._fields) + STOPS), np.int32)
        return Orders(counts, np.zeros((sequences, len(Rates._fields)), np.float32))


class DraftLayout(NamedTuple):
    """The rows that a drafter reads. The *newest* token is the anchor, or else the chain's last guess."""

    kind: Literal["block", "shifted", "anchored", "model"]
    """- `block`: the anchor and blanks, which all see each other.
    - `shifted`: the newest token, in the cell before its own.
    - `anchored`: the newest token, at the anchor's position, seeing the cells before that.
    - `model`: the tokens from `Order.first` on; later the newest, or with recurrent layers all the guesses.
    """
    vocab_size: int
    blank: int = 0
    """Also stands for the ids that the drafter lacks."""
    block: int = 1
    first_state: int = 0
    """`DraftRows.sources` names row `first_state + i` for the last guess of sequence `i`."""


class DraftRows(NamedTuple, Generic[T]):
    rows: Rows[T]
    """The host gives the page tables and the runs' states."""
    room: T
    """As long as the rows may be."""
    lasts: T
    """`[sequences]`: each one's last row."""
    sources: T
    """`[sequences]`: `Cursor.draw` for the first guess."""


class Beam(NamedTuple, Generic[T]):
    """The best guesses at one depth. Both are `[sequences * BEAM]` int32."""

    tokens: T
    parents: T
    """Each one's row in the beam before."""


class Trees(NamedTuple, Generic[T]):
    """Each sequence's guesses, the likeliest first. All are `[sequences, NODES]`."""

    tokens: T
    parents: T
    """-1 is the anchor."""
    paths: T
    hinted: T
    """1 where the guess is more lookup's than the network's."""
    chances: T
    """Uncorrected, and given that the ancestors are right."""
    worths: T
    """The corrected chance of being accepted, or -1 where there is no guess."""


class Fed(NamedTuple, Generic[T]):
    """The inputs of the model's step. `drafter.NextTokens` describes the two in the middle."""

    rows: Rows[T]
    following: T
    wanted: T
    draws: Draws[T]


class Result(NamedTuple):
    """How a step went for one sequence."""

    first_draw: int
    rows: int
    """Its anchor's and its first guesses', or 0 if it had ended."""
    path: int
    """Of the last guess that was accepted."""
    ended: int
    depth: int
    """To which the drafter had guessed."""


class LoopOps(Ops, Protocol):
    """Tensors that these ops return in place of a program's inputs may be those inputs, overwritten."""

    def write_words(self, memory: Memory[Tensor], words: Tensor, start: Tensor) -> None:
        """Into `texts`, from `start[0]` on."""

    def draft_rows(
        self, memory: Memory[Tensor], orders: Orders[Tensor], given: DraftRows[Tensor], layout: DraftLayout
    ) -> DraftRows[Tensor]:
        """A drafter's next rows. There are none once no chain has the chance `Rates.deeper`."""

    def branch(
        self,
        memory: Memory[Tensor],
        orders: Orders[Tensor],
        logits: Tensor,
        ids: Tensor | None,
        places: Tensor | None = None,
        bias: tuple[Tensor, Matrix] | None = None,
    ) -> Beam[Tensor]:
        """Note the children of each guess in the beam, go one deeper, and return the best as the next beam.

        With `places`, each sequence has `BEAM` rows, and row `i` has the logits `places[i]`, plus row `i` of
        `linear(*bias)`. Without, it has one row and no bias. Children are rated with the target's own
        penalties, filters and noise.
        """

    def branch_among(
        self,
        memory: Memory[Tensor],
        orders: Orders[Tensor],
        drawn: Drawn[Tensor],
        count: int,
        places: Tensor,
        queries: Tensor,
        table: Matrix,
    ) -> Beam[Tensor]:
        """`branch` among the `count` top tokens of draw `places[i]`.

        A token's logit is its logprob, plus the product of `queries[i]` and its row of the table.
        """

    def grow_trees(
        self, memory: Memory[Tensor], orders: Orders[Tensor], asked: Tensor | None = None
    ) -> Trees[Tensor]:
        """Best first, from the drafter's guesses and from lookup's vote after each of them.

        An empty `asked` says that no guess gets a row and no tree is read, so they may be left as they were.
        """

    def lay_out(
        self, memory: Memory[Tensor], orders: Orders[Tensor], trees: Trees[Tensor] | None, given: Fed[Tensor]
    ) -> tuple[Fed[Tensor], Tensor]:
        """Add each anchor and the best of all guesses to the host's rows, and start each sequence's `Result`.

        The host gives every sequence's pages and states, and pads `following` and `wanted` to their bounds.
        """

    def accept(
        self,
        memory: Memory[Tensor],
        orders: Orders[Tensor],
        trees: Trees[Tensor] | None,
        results: Tensor,
        drawn: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """Add the accepted guesses and the next token to each text.

        Returns the whole results, and the ends for `Ops.keep_path`.
        """
