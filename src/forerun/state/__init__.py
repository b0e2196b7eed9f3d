"""The state of sequences: pages of K/V, their reuse, and the forward pass that fills them."""
