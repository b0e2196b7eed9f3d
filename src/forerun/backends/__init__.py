"""Implementations of the ops in `forerun.core.ops`."""
