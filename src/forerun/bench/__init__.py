"""Measurements, made through the same engine as `forerun run`."""

from typing import Any

FRESH: dict[str, Any] = {"lookup_history": 0, "scheduler_cache": False}
"""Settings of every benchmark. Its prompts are repeated, so it must learn nothing from earlier replies."""
