"""The decode loop. It sees tokens, never text."""

from forerun.engine.loop import PREFILL_CHUNK, Engine, draft_rows
from forerun.engine.request import Cycle, Logprob, Request

__all__ = ["PREFILL_CHUNK", "Cycle", "Engine", "Logprob", "Request", "draft_rows"]
