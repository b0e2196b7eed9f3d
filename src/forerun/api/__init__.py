"""The Python interface, and the wiring behind it: which backend, which drafters, how much context."""

from forerun.api.llm import LLM, Stream, load
from forerun.api.prompts import Prompt
from forerun.api.reply import Completion

__all__ = ["LLM", "Completion", "Prompt", "Stream", "load"]
