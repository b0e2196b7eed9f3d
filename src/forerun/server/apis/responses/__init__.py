"""OpenAI's `/v1/responses`."""

from forerun.server.apis.responses.reply import Responses
from forerun.server.apis.responses.store import ResponseStore

__all__ = ["ResponseStore", "Responses"]
