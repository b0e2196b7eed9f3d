"""Moved to `forerun.text.tools`."""

from forerun.text.tools import MARKUP, detect_dialect

__all__ = ["MARKUP", "detect_dialect"]
