"""Implementations of the ops in `forerun.contracts.ops`."""
