"""The loop's former home."""

from forerun.engine.loop import PREFILL_CHUNK, Engine, draft_rows

__all__ = ["PREFILL_CHUNK", "Engine", "draft_rows"]
