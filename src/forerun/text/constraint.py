"""Moved to `forerun.text.tools`."""

from forerun.text.tools.constraint import Constraint, Grammars

__all__ = ["Constraint", "Grammars"]
