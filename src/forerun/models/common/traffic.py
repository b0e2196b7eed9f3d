"""The one count of the weights that a token reads, for the scheduler and for the benchmarks."""

from collections.abc import Mapping

BUFFERS = ("tid2eid", "exp_probs_b")
"""Tensors that are not trained, and that published counts of parameters leave out."""

LOOKED_UP = ("tid2eid", "_ape", "per_layer_token_embd")
"""Tables, beside the embedding, of which a token reads one row."""


def weights_read(sizes: Mapping[str, int]) -> tuple[int, int]:
    """From each tensor's bytes by GGUF name: those that every token reads, and those of all routed experts.

    An embedding table counts only if it is also the head.
    """
    unread = ("token_embd", *LOOKED_UP) if "output.weight" in sizes else LOOKED_UP
    read = {name: size for name, size in sizes.items() if not any(word in name for word in unread)}
    routed = sum(size for name, size in read.items() if "_exps" in name)
    return sum(read.values()) - routed, routed
