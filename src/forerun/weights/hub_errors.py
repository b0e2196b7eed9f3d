"""Asks the hub again when it is busy, and says in one line why it would not answer."""

import time
from collections.abc import Callable
from typing import TypeVar

from huggingface_hub import errors

from forerun.contracts.errors import ForerunError, ModelError
from forerun.weights.hub_names import UnknownModelError

RETRY_PAUSES = (1.0, 4.0, 15.0)
"""Seconds to wait after each answer in a row that says to come back later."""

MAX_PAUSE = 60.0

_BUSY = (408, 429, 500, 502, 503, 504)

T = TypeVar("T")


def ask(repo: str, request: Callable[[], T]) -> T:
    """Make a request about a repository. Whatever goes wrong, but for the disk, becomes a `ModelError`."""
    pauses = list(RETRY_PAUSES)
    while True:
        try:
            return request()
        except ForerunError:
            raise
        except Exception as error:  # the HTTP client, and so its exceptions, differ between hub versions
            if isinstance(error, OSError) and error.errno:
                raise
            cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else error
            if not (isinstance(cause, errors.HfHubHTTPError) and _status(cause) in _BUSY and pauses):
                raise _explained(repo, cause or error) from None
            asked = cause.response.headers.get("Retry-After", "")
            time.sleep(min(max(pauses.pop(0), float(asked) if asked.isdecimal() else 0), MAX_PAUSE))


def _status(error: BaseException) -> int | None:
    return error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None


def _explained(repo: str, error: BaseException) -> ModelError:
    absent, status = "not a local path or a cached model", _status(error)
    detail = f"HTTP {status}" if status else " ".join(str(error).split())[:120] or type(error).__name__
    if isinstance(error, errors.GatedRepoError):
        cause = "the repository is gated; accept its terms, then run `hf auth login` or set HF_TOKEN"
    elif status == 404 or isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        cause = "no such file, folder or repository (a private one needs `hf auth login` or HF_TOKEN)"
        return UnknownModelError(f"{repo}: {cause}")
    elif isinstance(error, errors.OfflineModeIsEnabled):
        cause = f"{absent}, and HF_HUB_OFFLINE forbids a download"
    elif status in (401, 403):
        cause = f"{absent}, and the hub refuses access ({detail}); check the name and your token"
        return UnknownModelError(f"{repo}: {cause}")
    elif status:
        cause = f"{absent}, and the hub is not serving it ({detail}); try again later"
    else:
        cause = f"the hub cannot be reached ({detail}); a download that has begun will resume"
    return ModelError(f"{repo}: {cause}")
