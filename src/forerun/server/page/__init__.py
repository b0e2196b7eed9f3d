"""Serves the chat page, whose files lie in `static/`."""

from pathlib import Path

from starlette.requests import Request
from starlette.responses import Response

_STATIC = Path(__file__).parent / "static"
# Not from `mimetypes`: on Windows it reads the registry, which may call a script plain text.
_TYPES = {".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
_ASSETS = {
    f"/page/{file.relative_to(_STATIC).as_posix()}": file
    for file in _STATIC.rglob("*")
    if file.suffix in _TYPES
}

PATHS = frozenset(_ASSETS)
"""The routes of the page's scripts, styles and icon. They hold no secret, and need no key."""

_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "img-src 'self'",
    "connect-src 'self'",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    # With no policy allowed, the browser refuses to parse any string as HTML.
    "require-trusted-types-for 'script'",
    "trusted-types 'none'",
)
_HEADERS = {
    "content-security-policy": "; ".join(_POLICY),
    "x-content-type-options": "nosniff",
    "x-dns-prefetch-control": "off",
    "referrer-policy": "same-origin",  # under `no-referrer`, a browser may send its POSTs with a null Origin
    "cross-origin-opener-policy": "same-origin",
    "cross-origin-resource-policy": "same-origin",
    "cache-control": "no-cache",  # or an upgrade would mix old modules with new ones
}


def wants_page(request: Request) -> bool:
    """A browser asks for HTML first. So does Java's HTTP client, which wants the JSON."""
    accepted = request.headers.get("accept", "")
    return accepted.startswith("text/html") and not request.headers.get("user-agent", "").startswith("Java/")


def index() -> Response:
    headers = _HEADERS | {"vary": "accept"}
    return Response((_STATIC / "index.html").read_bytes(), media_type="text/html", headers=headers)


async def asset(request: Request) -> Response:
    """The endpoint of each of `PATHS`."""
    file = _ASSETS[request.scope["path"]]
    return Response(file.read_bytes(), media_type=_TYPES[file.suffix], headers=_HEADERS)
