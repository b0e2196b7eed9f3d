"""The one thread that touches the engine.

Python raises KeyboardInterrupt only in the main thread, so none can land inside a step; and requests from any
number of threads share steps, since they all come through one queue.
"""

import os
import threading
from queue import SimpleQueue
from typing import Literal

from forerun.contracts.errors import ForerunError
from forerun.engine import Request
from forerun.generation.profile import Profile, profiled_step
from forerun.generation.recording import Recorder
from forerun.generation.reply import Reply
from forerun.generation.scheduler_cache import SchedulerCache
from forerun.loading.plan import Loaded

CLOSED = "the model is closed"


class Worker:
    def __init__(
        self, loaded: Loaded, scheduler_cache: SchedulerCache | None, recorder: Recorder | None = None
    ) -> None:
        self._scheduler_cache, self._recorder = scheduler_cache, recorder
        self._orders: SimpleQueue[tuple[Literal["start", "cancel"], Reply] | None] = SimpleQueue()
        self._requests: dict[Reply, Request] = {}
        self._replies: dict[Request, Reply] = {}
        self._profiles: dict[Request, Profile] = {}
        self._gate = threading.RLock()  # no reply is queued once `_refusal` is set
        self._refusal: str | None = None
        self._process = os.getpid()
        self._thread = threading.Thread(target=self._run, args=(loaded,), name="forerun-engine", daemon=True)
        self._thread.start()

    @property
    def is_running(self) -> bool:
        return self._refusal is None

    def check_process(self) -> None:
        """A forked child has a copy of the queue, but not the thread that empties it."""
        if os.getpid() != self._process:
            raise ForerunError(
                "the model was loaded before this process was forked, and its threads are the parent's; "
                "load it in the child process"
            )

    def start(self, reply: Reply) -> None:
        self.check_process()
        with self._gate:
            if self._refusal:
                raise ForerunError(self._refusal)
            self._orders.put(("start", reply))

    def cancel(self, reply: Reply) -> None:
        """Takes no lock, so a finalizer may call it at any moment."""
        if not reply.ended:
            self._orders.put(("cancel", reply))

    def close(self) -> None:
        """Cancel what is running, and wait for the backend to be closed."""
        if os.getpid() != self._process:
            return
        with self._gate:
            self._refusal = CLOSED
            self._orders.put(None)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _run(self, loaded: Loaded) -> None:
        try:
            while self._take_orders(loaded):
                step = profiled_step(loaded, self._profiles) if self._profiles else loaded.engine.step()
                for outcome in step.outcomes:
                    self._report(loaded, outcome.request)
                if self._scheduler_cache and not self._replies:
                    self._scheduler_cache.save_if_due()
            for request in list(self._replies):
                loaded.engine.cancel(request)
                self._report(loaded, request)
            if self._scheduler_cache:
                self._scheduler_cache.save()
        except BaseException as failure:
            self._fail(failure)
        finally:
            self._scheduler_cache = None
            if self._recorder:
                self._recorder.close()
            loaded.engine.close()
            loaded.backend.close()

    def _take_orders(self, loaded: Loaded) -> bool:
        """Waits for one if nothing is running. False when it is time to close."""
        while not self._replies or not self._orders.empty():
            order = self._orders.get()
            if order is None:
                return False
            action, reply = order
            if action == "start":
                self._submit(loaded, reply)
            elif request := self._requests.get(reply):
                loaded.engine.cancel(request)
                self._report(loaded, request)
        return True

    def _submit(self, loaded: Loaded, reply: Reply) -> None:
        try:
            request = reply.submit(loaded.engine)
        except Exception as refusal:
            reply.end(refusal)
            return
        self._requests[reply], self._replies[request] = request, reply
        if reply.profile:
            self._profiles[request] = reply.profile

    def _report(self, loaded: Loaded, request: Request) -> None:
        reply = self._replies[request]
        try:
            if request.error:
                reply.end(request.error)
            elif request.finish_reason:
                if self._recorder:
                    self._recorder.add(reply.job.ids, request.output)
                reply.finish(request)
            else:
                reply.publish(request)
        except Exception as failure:
            loaded.engine.cancel(request)
            reply.end(failure)
        if request.finish_reason:
            del self._replies[request], self._requests[reply]
            self._profiles.pop(request, None)

    def _fail(self, failure: BaseException) -> None:
        """A fault that the engine cannot lay on one request leaves it in no known state."""
        with self._gate:
            self._refusal = f"the engine stopped after an error ({failure!r}); load the model again"
        waiting = list(self._requests)
        for held in self._requests, self._replies, self._profiles:
            held.clear()
        while not self._orders.empty():
            if (order := self._orders.get()) and order[0] == "start":
                waiting.append(order[1])
        for reply in waiting:
            reply.end(failure)
