"""The decode loop. It sees tokens, never text."""

from forerun.engine.engine import Engine
from forerun.engine.request import Cycle, Logprob, Request

__all__ = ["Cycle", "Engine", "Logprob", "Request"]
