"""What to tell the user about the type of the K/V."""

from collections.abc import Iterator

from forerun.contracts.kv_types import BITS, F16, KV_BLOCK, KeyValueTypes
from forerun.contracts.state import KeyValues, Pooled, Ring, StateSpec


def smaller_types(types: KeyValueTypes) -> list[str]:
    """The largest first."""
    return [kind for kind, bits in BITS.items() if 2 * bits < BITS[types.keys] + BITS[types.values]]


def kept_in_f16(types: KeyValueTypes, state: StateSpec) -> Iterator[str]:
    """A notice for each part of a model's state that does not get the types that were asked for."""
    if types == F16:
        return
    if any(isinstance(layer, Pooled | Ring) for layer in state):
        yield f"this model's latent K/V stays in f16, not in {types}"
    for size in sorted({layer.head_dim for layer in state if isinstance(layer, KeyValues)}):
        if size % KV_BLOCK:
            yield f"K/V stays in f16 for heads of {size}, since {types} needs a multiple of {KV_BLOCK}"
