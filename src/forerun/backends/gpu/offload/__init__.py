"""Experts that live in the host's memory, computed on the card with exactly the CPU backend's bits.

Since both devices give the same bits, an expert may run on either without changing a token. So the card keeps
a cache of the busiest ones, and for a long prompt it streams the rest in.
"""
