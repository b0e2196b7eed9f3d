"""Refusals, in the form that each API's clients recognise."""

import json
import logging
import re
from collections.abc import Mapping
from typing import Any, Literal, TypeAlias

from pydantic import ValidationError
from starlette.responses import JSONResponse

from forerun.contracts.errors import ContextError, ModelError, PromptError, SettingsError
from forerun.generation.embedding import InputTooLongError

Api: TypeAlias = Literal["openai", "anthropic", "ollama"]

# By status: the error's type for OpenAI's clients and for Anthropic's.
_TYPES = {
    401: ("authentication_error", "authentication_error"),
    403: ("permission_error", "permission_error"),
    404: ("invalid_request_error", "not_found_error"),
    413: ("invalid_request_error", "request_too_large"),
    429: ("rate_limit_error", "rate_limit_error"),
    500: ("server_error", "api_error"),
    503: ("server_error", "api_error"),
}

_log = logging.getLogger(__name__)


def api_of(path: str) -> Api:
    return (
        "anthropic" if path.startswith("/v1/messages") else "ollama" if path.startswith("/api/") else "openai"
    )


def dump(value: Any) -> str:
    """ASCII, so that no reader of events can take a character for the end of a line."""
    return json.dumps(value, separators=(",", ":"), allow_nan=False)


class Json(JSONResponse):
    def render(self, content: Any) -> bytes:
        return dump(content).encode()


class RefusalError(Exception):
    def __init__(
        self,
        message: str,
        status: int = 400,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.message, self.status, self.code, self.headers = message, status, code, headers

    @classmethod
    def of(cls, error: Exception) -> "RefusalError":
        if isinstance(error, RefusalError):
            return error.with_traceback(None)  # its frames would keep the body alive, in a cycle
        if isinstance(error, InputTooLongError):
            return cls(str(error), code="context_length_exceeded")
        if isinstance(error, ContextError):
            message = f"prompt is too long: {error.tokens} tokens > {error.context - 1} maximum"
            return cls(message, code="context_length_exceeded")
        if isinstance(error, ValidationError):
            deepest = max(error.errors(include_input=False), key=lambda each: len(each["loc"]))
            # The path also names the alternatives of a union, which the client has never heard of.
            path = (s for s in map(str, deepest["loc"]) if re.fullmatch("[a-z0-9_]+", s) and s != "str")
            cause = re.sub("a valid dictionary.*", "an object", deepest["msg"])
            return cls(f"{'.'.join(path) or 'the body'}: {cause}"[:500])
        if isinstance(error, PromptError | SettingsError | ModelError):
            return cls(str(error)[:500])
        return cls(f"the server failed: {error!r:.300}", 500)

    def body(self, api: Api) -> dict[str, Any]:
        if api == "ollama":
            return {"error": self.message}
        kind = _TYPES.get(self.status, ("invalid_request_error",) * 2)[api == "anthropic"]
        if api == "anthropic":
            return {"type": "error", "error": {"type": kind, "message": self.message}}
        return {"error": {"message": self.message, "type": kind, "param": None, "code": self.code}}

    def response(self, path: str) -> Json:
        return Json(self.body(api_of(path)), self.status, self.headers)


def refusal_for(error: BaseException) -> RefusalError:
    """Logs what is not the client's fault. A request's task is cancelled only when the server stops."""
    if not isinstance(error, Exception):
        return RefusalError("the server is shutting down", 503)
    refusal = RefusalError.of(error)
    if refusal.status >= 500:
        _log.error("%s", refusal.message)
    return refusal
