"""The socket, and the server's life on it."""

import asyncio
import errno
import gc
import logging
import signal
import socket
import sys
from contextlib import ExitStack
from typing import Any

import uvicorn
import uvicorn.server
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from forerun.config.settings import Settings
from forerun.contracts.errors import SettingsError

DRAIN_SECONDS = 30
"""How long running replies may go on after SIGTERM, Ctrl-C or Windows's Ctrl-Break."""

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
        if getattr(problem, "errno", None) == errno.EADDRINUSE:
            reason = "Address already in use"  # Windows has other words for it
        raise SettingsError(f"cannot listen on {settings.host} port {settings.port}: {reason}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    return listener


def address(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class _Server(uvicorn.Server):
    """When it stops, it does not wait for the requests whose bodies are still arriving."""

    def __init__(self, app: ASGIApp, **options: Any) -> None:
        super().__init__(uvicorn.Config(self._answer, interface="asgi3", **options))
        self._app = app
        self._arriving: set[asyncio.Task[Any] | None] = set()

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        arrived = False

        async def receive_noting() -> Message:
            nonlocal arrived
            if arrived:
                return await receive()
            self._arriving.add(task := asyncio.current_task())
            try:
                message = await receive()
            finally:
                self._arriving.remove(task)
            arrived = not message.get("more_body")
            return message

        await self._app(scope, receive_noting, send)

    if sys.platform == "win32":

        def run(self, sockets: list[socket.socket] | None = None) -> None:
            from forerun.server.windows import event_loop

            with asyncio.Runner(loop_factory=event_loop) as runner:
                runner.run(self.serve(sockets))

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        for task in filter(None, self._arriving):
            task.cancel()
        await super().shutdown(sockets)


def make_server(app: ASGIApp) -> uvicorn.Server:
    return _Server(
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


def serve(app: ASGIApp, listener: socket.socket) -> None:
    """Until a signal, and then until the running replies end. A second Ctrl-C does not wait for them."""
    sys.setswitchinterval(SWITCH_SECONDS)
    server = make_server(app)
    server.config.load()
    gc.freeze()  # or each full collection would stop all threads to walk through what the imports made
    with ExitStack() as handlers:
        # Uvicorn raises the signal again when it is done, which would leave cache pages unwritten.
        for number in uvicorn.server.HANDLED_SIGNALS:
            handlers.callback(signal.signal, number, signal.signal(number, server.handle_exit))
        server.run([listener])
