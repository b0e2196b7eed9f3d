"""Model files: GGUF, safetensors folders, and either from the Hugging Face hub."""

from forerun.formats.checkpoint import Checkpoint
from forerun.formats.source import open_checkpoint

__all__ = ["Checkpoint", "open_checkpoint"]
