"""A model in a process of its own: ending that frees the card, and clears any error of the card's."""

import multiprocessing
import sys
import time
import traceback
from argparse import Namespace
from collections.abc import Iterator
from importlib import import_module
from multiprocessing.connection import Connection

from tools.gpu_figures.record import Figure


class PartError(Exception):
    """The model is still loaded, and the card still works."""


class FatalError(PartError):
    """The worker is of no more use."""


def _check_card() -> None:
    """After a kernel's fault, every call fails."""
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        torch.cuda.synchronize()


def _serve(model: str, options: Namespace, pipe: Connection) -> None:
    """For each part's name, sends its figures and then None, or an error."""
    cause = ""
    try:
        module = import_module(f"tools.gpu_figures.{'small' if model == 'small' else 'large'}")
        parts = module.Parts(getattr(options, model), options)
        for part in iter(pipe.recv, None):
            try:
                for figure in getattr(parts, part)():
                    pipe.send(figure)
            except Exception:
                cause = traceback.format_exc()
                _check_card()
                parts.recover()
            pipe.send(PartError(cause) if cause else None)
            cause = ""
    except (EOFError, KeyboardInterrupt):
        return
    except Exception:
        pipe.send(FatalError(cause or traceback.format_exc()))


class Worker:
    """Its first part is `load`."""

    def __init__(self, model: str, options: Namespace) -> None:
        context = multiprocessing.get_context("spawn")
        self.model, self._limit = model, options.limit
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(model, options, theirs))
        self._process.start()
        theirs.close()

    def run(self, part: str) -> Iterator[Figure]:
        deadline = time.monotonic() + self._limit
        try:
            self._pipe.send(part)
            while self._pipe.poll(max(0, deadline - time.monotonic())):
                if (message := self._pipe.recv()) is None:
                    return
                if isinstance(message, PartError):
                    raise message
                yield message
        except (EOFError, ConnectionError):
            self._process.join()
            raise FatalError(f"its process ended with status {self._process.exitcode}") from None
        raise FatalError(f"it took more than {self._limit} s (--limit)")

    def close(self) -> None:
        self._process.kill()  # there is nothing to save, and an orderly end takes seconds
        self._process.join()
        self._pipe.close()
