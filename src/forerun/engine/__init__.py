"""The decode loop. It sees tokens, never text."""

from forerun.engine.engine import Engine
from forerun.engine.request import Logprob, Request

__all__ = ["Engine", "Logprob", "Request"]
