"""Launch shapes, by device. `tuned.py` has those that a user may change.

Only `programs`, `expert_programs`, `cells`, `splits` and `transposed_lines` bear on the order of a sum, and
none of them depends on the row count.
"""

from typing import Any, NamedTuple

from forerun.backends.gpu.kernels.common import fixed_all
from forerun.backends.gpu.kernels.products import Loop
from forerun.backends.gpu.layout import BLOCK

MOST_SEGMENTS = 8
OVERHEAD = 0.5
"""What starting a program costs, and what reading a segment's sums does, in the time of a block."""
NARROW_ROWS = 32
MEMORY_BOUND = 8
"""The bits of the weights that take longer to read than to unpack."""
LARGE_MATRIX = 30_000_000
"""In weights: all of a 27B model's."""
REGISTERS = 1 << 16
"""Of an NVIDIA processor."""
WIDEST_USUAL_HEAD = 256
TRANSPOSED_HEAD = 128


class Card(NamedTuple):
    name: str
    arch: str
    """Such as `sm_90` or `gfx942`."""
    processors: int
    shared_bytes: int
    """The shared memory that one program may have."""
    integrated: bool = False
    """Whether its memory is the host's."""

    @property
    def can_chain(self) -> bool:
        """Whether it has programmatic dependent launch."""
        return self.arch.startswith("sm_") and int(self.arch[3:]) >= 90


class Tiling(NamedTuple):
    """How a product is launched. `kernels.products.Loop` gives the meanings."""

    rows: int
    outputs: int
    warps: int
    slices: int
    stages: int


class Tuning(NamedTuple):
    tilings: tuple[Tiling, ...]
    """By rising rows, from 16: for fewer, Triton takes another instruction, with another order of sums."""
    programs: int
    """Product programs of 64 outputs that keep a processor busy. Columns are split to reach that."""
    cells: int
    """In a block of attention, for heads of up to 256."""
    attention_stages: int
    experts: Tiling = Tiling(16, 64, 4, 1, 3)
    """Its rows are a band."""
    expert_programs: int = 6
    """As `programs`, for the gates and ups of one row's experts."""
    crowded_stages: int = 0
    """Of attention with the widest usual heads, where they let two programs share a processor."""
    transposed_lines: int = 0
    """Of a transposed tile of attention, on a card whose products have the same bits either way round."""
    delta_stages: int = 3
    splits: int = 32
    ptx: bool = True
    chained: bool = False
    """Whether a kernel may start before the last has ended (programmatic dependent launch)."""
    prefetched: int = 0
    """The blocks that a narrow product's program fetches before it waits, if kernels are chained."""
    large_prefetched: int = 0
    """The same for a large matrix of fewer bits, on a card whose memory is slower than its unpacking."""
    job_registers: int = 0
    """A bound for a job's thread. Without one, ptxas saves registers by waiting for loads in batches."""
    row_programs: int = 0
    """The most that a product of one row may have, to share a launch with its jobs."""
    resident: tuple[int, ...] = ()
    """The narrow product programs that a processor holds at once, by the bits of their weights."""

    def filling_segment(self, card: Card, outputs: int, blocks: int, programs: int = 0) -> int:
        """The blocks that one program sums, so that each processor gets about so many programs."""
        wanted = card.processors * (programs or self.programs) * 64 // outputs
        return -(-blocks // max(1, min(wanted, blocks // 2, MOST_SEGMENTS)))

    def segment(self, card: Card, outputs: int, blocks: int, bits: int) -> int:
        """For a dense product, whose time is that of the processor that has the most to unpack."""
        if not self.resident or bits == MEMORY_BOUND:
            return self.filling_segment(card, outputs, blocks)
        resident = self.resident[bits]

        def cost(segment: int) -> float:
            segments = -(-blocks // segment)
            programs = -(-segments * outputs // (64 * card.processors))
            idle = max(self.programs - (programs % resident or resident), 0)  # places in the last wave
            return (programs + idle) * segment + OVERHEAD * (programs + segments)

        counts = range(1, max(1, min(blocks // 2, MOST_SEGMENTS)) + 1)
        return min((-(-blocks // count) for count in counts), key=cost)

    def product_options(
        self, tiling: Tiling, bits: int, experts: bool = False, weights: int = 0
    ) -> dict[str, Any]:
        """Prefetching slows the jobs before a product, so it pays only where reading takes the time.

        Registers are bounded where a few more would cost a processor one of its programs.
        """
        rows, outputs, warps, slices, stages = tiling
        narrow = rows <= NARROW_ROWS
        if experts or bits == MEMORY_BOUND:
            prefetched = self.prefetched * narrow
        else:
            prefetched = self.large_prefetched * (rows == 16 and weights >= LARGE_MATRIX)
        loop = Loop._make(
            fixed_all(rows, outputs, slices, stages, self.ptx, narrow, prefetched * self.chained)
        )
        options = {"loop": loop, "num_warps": warps}
        if self.resident and tiling == _NARROW[0]:
            options["maxnreg"] = REGISTERS // (32 * warps * self.resident[bits]) // 8 * 8
        return options

    def transposes(self, head_dim: int, bits: int) -> bool:
        """Whether attention turns its tiles round for a few rows. F16 would pay for it in prefill."""
        return self.transposed_lines > 0 and bits < 16 and head_dim == TRANSPOSED_HEAD and self.cells >= 32

    def attention(self, card: Card, head_dim: int, crowded: bool = False) -> tuple[int, int]:
        """A tile's lines, and the blocks in flight. Wider heads get fewer lines, to fit the registers.

        A `crowded` launch has more programs than the card has processors.
        """
        if head_dim == WIDEST_USUAL_HEAD and crowded and self.crowded_stages:
            return 64, self.crowded_stages
        if head_dim <= WIDEST_USUAL_HEAD:
            return 64, min(self.attention_stages, 3)
        lines, block_bytes = 32 if card.shared_bytes >= 256 * head_dim else 16, 2 * 2 * 16 * head_dim
        fitting = (card.shared_bytes - 2 * lines * head_dim) // block_bytes
        return lines, max(1, min(self.attention_stages, fitting, 3))

    def expert_tiling(self, card: Card, bits: int) -> Tiling:
        return self._replace(tilings=(self.experts,)).tiling(card, self.experts.rows, bits)

    def tiling(self, card: Card, rows: int, bits: int) -> Tiling:
        """The one that pads `rows` least, with as many stages as fit for weights of `bits`."""
        covering = [each for each in self.tilings if each.rows >= rows]
        tiling = covering[0] if covering else min(self.tilings[:-3:-1], key=lambda each: -rows % each.rows)
        stage_bytes = BLOCK * (16 * tiling.rows + (bits + 1) * tiling.outputs) // 8
        return tiling._replace(stages=max(1, min(tiling.stages, card.shared_bytes // stage_bytes)))


_NARROW = Tiling(16, 64, 4, 1, 3), Tiling(32, 64, 4, 1, 3)

HOPPER = Tuning(
    (*_NARROW, Tiling(64, 128, 8, 4, 3), Tiling(128, 64, 4, 1, 3)),
    programs=3,
    cells=32,
    attention_stages=5,
    crowded_stages=2,
    transposed_lines=16,
    chained=True,
    prefetched=3,
    job_registers=168,
    row_programs=320,
    resident=(5, 5, 5, 5, 5, 4, 4, 3, 3),
)
"""Timed on an H100 and an H200. The others are only known to compile and fit."""

NVIDIA = Tuning((*_NARROW, Tiling(64, 64, 4, 1, 3)), programs=3, cells=16, attention_stages=3)
AMD = Tuning(
    (Tiling(16, 64, 4, 1, 2), Tiling(32, 64, 4, 1, 2)), programs=4, cells=16, attention_stages=1, ptx=False
)


def tuning_for(card: Card) -> Tuning:
    if card.arch == "sm_90":
        return HOPPER._replace(large_prefetched=1) if "H100" in card.name else HOPPER
    return NVIDIA if card.arch.startswith("sm_") else AMD
