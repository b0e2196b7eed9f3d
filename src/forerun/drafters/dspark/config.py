"""What a block drafter's file says of its network."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

from forerun.contracts.batch import MAX_TOP_LOGPROBS
from forerun.contracts.drafter import MAX_DRAFT
from forerun.layers.transformer import ModelConfig
from forerun.layers.weights import Entry, Listing
from forerun.models.common.config import MAX_WIDTH
from forerun.models.common.fields import Fields

MarkovKind = Literal["none", "vanilla", "gated", "rnn"]

CODEBOOKS = ("selector_predecessor.weight", "selector_successor.weight")


class DFlash2Spec(NamedTuple):
    """What DFlash2 adds to DFlash: convolutions along the block, and a selector among each row's best."""

    kernel_size: int
    group_size: int
    """Columns that share the part of a kernel that depends on the input."""
    rank: int
    top_k: int
    """0, as is the rank, for the convolutions alone. `forerun train` adds them to DSpark."""

    @classmethod
    def read(cls, fields: Fields, width: int, selector: bool = True) -> "DFlash2Spec":
        group_size = fields.integer("conv_group_size", 1, width)
        if width % group_size:
            raise fields.bad("conv_group_size", f"a divisor of the width, {width}")
        return cls(
            fields.integer("conv_kernel_size", 1, MAX_DRAFT + 1),
            group_size,
            fields.integer("selector_rank", 1, MAX_WIDTH) if selector else 0,
            fields.integer("selector_top_k", 1, MAX_TOP_LOGPROBS) if selector else 0,
        )

    def tensors(self, trunk: ModelConfig, vocab_size: int) -> Listing:
        width, selector = trunk.width, "candidate_selector"
        listing = [
            Entry("selector_hidden.weight", f"{selector}.hidden_projection.weight", (self.rank, width))
        ]
        for name, role in zip(CODEBOOKS, ("predecessor", "successor"), strict=True):
            listing.append(Entry(name, f"{selector}.{role}_codebook", (vocab_size, self.rank)))
        listing = listing if self.top_k else []
        base, projection = (
            (2, self.kernel_size, width),
            (2 * self.kernel_size * width // self.group_size, width),
        )
        for index in range(trunk.depth):
            for ours, theirs in ("attn", "attention"), ("ffn", "mlp"):
                own, stored = f"blk.{index}.{ours}_conv", f"layers.{index}.{theirs}_conv"
                listing.append(Entry(f"{own}_base", f"{stored}.base_kernel", base))
                listing.append(Entry(f"{own}_proj.weight", f"{stored}.kernel_projection.weight", projection))
        return listing


class Layout(NamedTuple):
    """The settings, before the tensors or the target have been looked at."""

    name: str
    names: Mapping[str, str]
    """The file's name for each tensor that llama.cpp calls otherwise."""
    trunk: ModelConfig
    """Its `vocab_size` is 1 where the file does not say."""
    taps: tuple[int, ...] | int
    """Or only how many there are."""
    target_layers: int | None
    block: int
    mask_token: int
    first_row: int
    causal: tuple[bool, ...]
    value_scale: float
    """Multiplies attention's values."""
    dflash2: DFlash2Spec | None
    unknown: tuple[str, ...] = ()
    """Options whose meaning is not known."""


@dataclass(frozen=True, kw_only=True)
class DSparkConfig:
    trunk: ModelConfig
    taps: tuple[int, ...]
    """Tap `i` is the residual stream leaving the target's layer `i`; -1 is its embedding."""
    block: int
    mask_token: int
    first_row: int
    """The row that gives the first draft: 0 if rows predict the next position, 1 if their own."""
    causal: tuple[bool, ...]
    """For each layer, whether a row is blind to the block's later rows."""
    markov: MarkovKind
    rank: int
    confident: bool
    confidence_reads_markov: bool
    calibration: tuple[tuple[float, float], ...]
    """For each draft, what its confidence logit is divided by, and what is then added."""
    dflash2: DFlash2Spec | None = None

    @property
    def has_selector(self) -> bool:
        return bool(self.dflash2 and self.dflash2.top_k)


def block_size(fields: Fields) -> int:
    return fields.integer("block_size", 1, MAX_DRAFT + 1)
