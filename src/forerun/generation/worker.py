"""The one thread that touches the engine.

Python raises KeyboardInterrupt only in the main thread, so none can land inside a step; and requests from any
number of threads share steps, since they all come through one queue.
"""

import threading
from queue import SimpleQueue
from typing import Literal

from forerun.contracts.errors import ForerunError
from forerun.engine import Request
from forerun.generation.profile import profiled_step
from forerun.generation.reply import Reply
from forerun.loading.plan import Loaded


class Worker:
    def __init__(self, loaded: Loaded) -> None:
        self._orders: SimpleQueue[tuple[Literal["start", "cancel"], Reply] | None] = SimpleQueue()
        self._running: dict[Reply, Request] = {}
        self._gate = threading.RLock()  # no reply is queued once `_refusal` is set
        self._refusal: str | None = None
        self._thread = threading.Thread(target=self._run, args=(loaded,), name="forerun-engine", daemon=True)
        self._thread.start()

    @property
    def is_running(self) -> bool:
        return self._refusal is None

    def start(self, reply: Reply) -> None:
        with self._gate:
            if self._refusal:
                raise ForerunError(self._refusal)
            self._orders.put(("start", reply))

    def cancel(self, reply: Reply) -> None:
        """Takes no lock, so a finalizer may call it at any moment."""
        self._orders.put(("cancel", reply))

    def close(self) -> None:
        """Cancel what is running, and wait for the backend to be closed."""
        with self._gate:
            self._refusal = "the model is closed"
            self._orders.put(None)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _run(self, loaded: Loaded) -> None:
        try:
            while self._take_orders(loaded):
                if self._running:
                    self._step(loaded)
                    self._report(loaded)
            for request in self._running.values():
                loaded.engine.cancel(request)
            self._report(loaded)
        except BaseException as failure:
            self._fail(failure)
        finally:
            loaded.engine.close()
            loaded.backend.close()

    def _step(self, loaded: Loaded) -> None:
        if profiles := {request: reply.profile for reply, request in self._running.items() if reply.profile}:
            profiled_step(loaded, profiles)
        else:
            loaded.engine.step()

    def _take_orders(self, loaded: Loaded) -> bool:
        """Waits for one if nothing is running. False when it is time to close."""
        while not self._running or not self._orders.empty():
            order = self._orders.get()
            if order is None:
                return False
            action, reply = order
            if action == "start":
                try:
                    self._running[reply] = reply.submit(loaded.engine)
                except Exception as refusal:
                    reply.end(refusal)
            elif reply in self._running:
                loaded.engine.cancel(self._running[reply])
            if reply in self._running and self._running[reply].finish_reason:
                self._report(loaded)
        return True

    def _report(self, loaded: Loaded) -> None:
        for reply, request in list(self._running.items()):
            try:
                if request.error:
                    reply.end(request.error)
                elif request.finish_reason:
                    reply.finish(request)
                else:
                    reply.publish(request)
            except Exception as failure:
                loaded.engine.cancel(request)
                reply.end(failure)
            if request.finish_reason:
                del self._running[reply]

    def _fail(self, failure: BaseException) -> None:
        """A fault that the engine cannot lay on one request leaves it in no known state."""
        with self._gate:
            self._refusal = f"the engine stopped after an error ({failure!r}); load the model again"
        waiting = list(self._running)
        while not self._orders.empty():
            if (order := self._orders.get()) and order[0] == "start":
                waiting.append(order[1])
        for reply in waiting:
            reply.end(failure)
