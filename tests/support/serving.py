"""Servers on loopback: the real command, or the app on a thread of this process."""

import contextlib
import json
import os
import socket
import subprocess
import threading
import time

import httpx

from tests.support.command import PATIENCE, command_line
from tests.support.system import STOP, Signallable


def client_for(url, **options):
    return httpx.Client(base_url=url, timeout=PATIENCE, trust_env=False, **options)


def events(response):
    """The data of each server-sent event."""
    lines = (line.removeprefix("data: ") for line in response.iter_lines() if line.startswith("data: "))
    return (json.loads(line) for line in lines if line != "[DONE]")


def metric(client, name):
    lines = client.get("/metrics").text.splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.replace("{", " ").startswith(f"{name} "))


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.005)


class Served:
    """`forerun serve` on a free port. `notes` has what it has printed."""

    def __init__(self, *arguments, env=None, before=()):
        self.process = Signallable(
            [*before, *command_line("serve", "--port", 0, *arguments)],
            stderr=subprocess.PIPE,
            encoding="utf-8",
            env=os.environ | (env or {}),
        )
        self.notes = []
        for line in self.process.stderr:
            self.notes.append(line)
            if line.startswith("listening on "):
                break
        else:
            raise RuntimeError(f"the server ended with {self.process.wait()}: {''.join(self.notes)}")
        self.url = line.split()[-1]
        self.client = client_for(self.url)
        self._reader = threading.Thread(target=self.notes.extend, args=(self.process.stderr,))
        self._reader.start()

    def wait(self):
        status = self.process.wait(PATIENCE)
        self._reader.join()
        return status

    def stop(self):
        self.process.send_signal(STOP)
        return self.wait()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.client.close()
        self.process.kill()
        self.wait()
        self.process.stderr.close()


def served_here(model):
    return served_app(app_for(model), model.settings)


def app_for(model):
    from forerun.server.app import create_app
    from forerun.server.models import OneModel
    from forerun.server.service import Service

    return create_app(Service(OneModel(model)))


@contextlib.contextmanager
def served_pool(**given):
    """A server of all stored models, on a thread. Yields a client."""
    from forerun.config.settings import Settings
    from forerun.server.app import create_app
    from forerun.server.pool import ModelPool
    from forerun.server.service import Service

    settings = Settings.resolve({"threads": 1, "port": 0, **given})
    with contextlib.closing(ModelPool(settings)) as pool:
        pool.load_default()
        with served_app(create_app(Service(pool)), settings) as client:
            yield client


def stored_at(cache, repo):
    """The folder in which a model's files make it a stored one, if `cache` is the hub's."""
    home, commit = cache / f"models--{repo.replace('/', '--')}", "0" * 40
    (home / "refs").mkdir(parents=True, exist_ok=True)
    (home / "refs" / "main").write_text(commit)
    return home / "snapshots" / commit


def private_store(folder):
    """The variables under which a command sees only the models in `folder / "cache"`, and no hub."""
    names = "HF_HUB_CACHE", "HOME", "USERPROFILE", "LLAMA_CACHE", "OLLAMA_MODELS"
    places = {name: str(folder / ("cache" if name == "HF_HUB_CACHE" else "home")) for name in names}
    return places | {"HF_HUB_OFFLINE": "1"}


@contextlib.contextmanager
def hanging_on(client, fields, path="/v1/chat/completions", withheld=0):
    """A request whose reply nobody reads, and which is dropped at the end. Its last bytes may never come."""
    data = json.dumps(fields).encode()
    with socket.create_connection((client.base_url.host, client.base_url.port), PATIENCE) as connection:
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data) + withheld}\r\n\r\n"
        connection.sendall(head.encode() + data)
        yield connection


@contextlib.contextmanager
def served_app(app, settings):
    """Yields a client."""
    from forerun.server import listener

    with listener.listen(settings) as bound, client_for(listener.address(bound)) as client:
        server = listener.make_server(app)
        thread = threading.Thread(target=server.run, args=([bound],))
        thread.start()
        try:
            yield client
        finally:
            server.should_exit = True
            thread.join()
