"""Who may ask, and how much they may send."""

import asyncio
import hmac
import ipaddress
import json
import re
from typing import Any

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Receive, Scope, Send

from forerun.config.settings import Settings
from forerun.server import page
from forerun.server.errors import RefusalError
from forerun.text.tools import check_depth, parse_json

MAX_BODY_BYTES = 8 << 20
MAX_BODY_DEPTH = 48
MAX_BODY_NESTS = 200_000
"""Lists and objects in a body. Parsing millions of empty ones would stall every other request."""
BODY_SECONDS = 60

OPEN_PATHS = ("/", "/api/hello", "/health")
"""These tell only whether the server is up, and need no key. Claude Code knocks at the first two."""

_HOST = re.compile(r"(?:\[(?P<six>[^\]]+)\]|(?P<name>[^:\[\]]+))(?::\d*)?")
_ESCAPED_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
_SURROGATE = re.compile("[\ud800-\udfff]")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def _is_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True


class Guard:
    """A web page can make a browser send requests here, under its own Origin or, by rebinding its name to
    this address, under its own Host. So both must be known."""

    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app = app
        self._exposed = not is_loopback(settings.host)
        self._hosts = {name.lower() for name in (settings.host, *settings.allow_host)}
        self._origins = settings.allow_origin
        self._key = settings.api_key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            self._check(Headers(scope=scope), scope["path"])
        except RefusalError as refusal:
            await refusal.response(scope["path"])(scope, receive, send)
        else:
            await self._app(scope, receive, send)

    def _check(self, headers: Headers, path: str) -> None:
        found = _HOST.fullmatch(headers.get("host", ""))
        host = (found["six"] or found["name"]).lower() if found else ""
        if not (is_loopback(host) or host in self._hosts or (self._exposed and _is_address(host))):
            raise RefusalError(f"the Host {host!r:.100} is not allowed; see --allow-host", 403)
        origin = headers.get("origin")
        own = (f"{scheme}://{headers['host']}" for scheme in ("http", "https"))  # the chat page's
        if origin not in (None, *own, *self._origins) and "*" not in self._origins:
            raise RefusalError(f"the Origin {origin!r:.100} is not allowed; see --allow-origin", 403)
        if self._key and path not in OPEN_PATHS and path not in page.PATHS:
            scheme, _, token = headers.get("authorization", "").partition(" ")
            offered = headers.get("x-api-key", ""), token.strip() if scheme.lower() == "bearer" else ""
            if not any(hmac.compare_digest(key.encode("latin-1"), self._key.encode()) for key in offered):
                challenge = {"www-authenticate": "Bearer"}
                raise RefusalError("the API key is missing or wrong", 401, "invalid_api_key", challenge)


async def read_body(request: Request) -> bytes:
    too_large = f"the body is larger than the limit of {MAX_BODY_BYTES >> 20} MiB"
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise RefusalError(too_large, 413)
    if request.headers.get("content-encoding", "identity").lower() != "identity":
        raise RefusalError("compressed bodies are not supported", 415)
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for piece in request.stream():
                if len(body) + len(piece) > MAX_BODY_BYTES:
                    raise RefusalError(too_large, 413)
                body += piece
    except (TimeoutError, ClientDisconnect):
        raise RefusalError(f"the body did not arrive within {BODY_SECONDS} seconds", 408) from None
    return bytes(body)


def parse_body(body: bytes) -> dict[str, Any]:
    if body.count(b"[") + body.count(b"{") > MAX_BODY_NESTS:
        raise RefusalError(f"the body has more than {MAX_BODY_NESTS} opening brackets", 413)
    try:
        text = body.decode(json.detect_encoding(body))
        value = parse_json(text)
    except ValueError as problem:
        raise RefusalError(f"the body is not valid JSON: {problem!s:.200}") from None
    if not isinstance(value, dict):
        raise RefusalError("the body must be a JSON object")
    check_depth(value, MAX_BODY_DEPTH, "the body")
    if _ESCAPED_SURROGATE.search(text):
        # JavaScript clients cut long texts in the middle of a pair, and then resend them with every turn.
        return dict(json.loads(_SURROGATE.sub("\ufffd", json.dumps(value, ensure_ascii=False))))
    return value
