"""Moved to `forerun.text.tools`."""

from forerun.text.tools.dialects import DEEPSEEK4, DSML, MARKUP, detect_dialect

__all__ = ["DEEPSEEK4", "DSML", "MARKUP", "detect_dialect"]
