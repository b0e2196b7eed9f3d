"""The socket, and the server's life on it."""

import gc
import logging
import signal
import socket
import sys
from contextlib import ExitStack

import uvicorn
from starlette.types import ASGIApp

from forerun.config.settings import Settings
from forerun.contracts.errors import SettingsError

DRAIN_SECONDS = 30
"""How long running replies may go on after SIGTERM or Ctrl-C."""

SWITCH_SECONDS = 0.001
"""The longest that the engine's thread waits for Python's lock while a prompt is being prepared."""


def listen(settings: Settings) -> socket.socket:
    """Before the model is loaded, so that a taken port is found at once and early clients wait."""
    if settings.host.count(":") == 1 or "/" in settings.host:
        raise SettingsError(f"--host takes a bare address, and --port the port; not {settings.host!r:.100}")
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        listener = socket.create_server((settings.host, settings.port), family=family, backlog=1024)
    except (OSError, TypeError) as problem:
        reason = str(getattr(problem, "strerror", None) or problem).partition(" (while")[0]
        raise SettingsError(f"cannot listen on {settings.host} port {settings.port}: {reason}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    return listener


def address(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def make_server(app: ASGIApp) -> uvicorn.Server:
    config = uvicorn.Config(
        app,
        ws="none",
        lifespan="off",
        log_config=None,
        log_level=logging.ERROR,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=120,  # longer than clients', so that none sends on a connection as it closes
        timeout_graceful_shutdown=DRAIN_SECONDS,
    )
    return uvicorn.Server(config)


def serve(app: ASGIApp, listener: socket.socket) -> None:
    """Until a signal, and then until the running replies end. A second Ctrl-C does not wait for them."""
    sys.setswitchinterval(SWITCH_SECONDS)
    server = make_server(app)
    server.config.load()
    gc.freeze()  # or each full collection would stop all threads to walk through what the imports made
    with ExitStack() as handlers:
        # Uvicorn raises the signal again when it is done, which would leave cache pages unwritten.
        for number in (signal.SIGINT, signal.SIGTERM):
            handlers.callback(signal.signal, number, signal.signal(number, server.handle_exit))
        server.run([listener])
