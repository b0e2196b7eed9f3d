"""The server's event loop on Windows. Import it only there."""

import sys

assert sys.platform == "win32"

import asyncio
import socket
from typing import Any

_CLIENT_LEFT = (64, 1236, 10053, 10054)
"""Windows's codes for a connection that was reset or aborted."""


class _Proactor(asyncio.IocpProactor):
    """Python's own closes the listening socket for good if a client leaves just as it is accepted."""

    def accept(self, listener: socket.socket) -> asyncio.Future[Any]:
        return asyncio.ensure_future(self._accept_next(listener))

    async def _accept_next(self, listener: socket.socket) -> Any:
        while True:
            try:
                return await super().accept(listener)
            except OSError as error:
                if error.winerror not in _CLIENT_LEFT:
                    raise


def event_loop() -> asyncio.AbstractEventLoop:
    return asyncio.ProactorEventLoop(_Proactor())
