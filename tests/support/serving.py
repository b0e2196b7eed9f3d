"""Servers on loopback: the real command, or the app on a thread of this process."""

import contextlib
import json
import os
import subprocess
import threading
import time

import httpx

from tests.support.command import PATIENCE, command_line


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
        self.process = subprocess.Popen(
            [*before, *command_line("serve", "--port", 0, *arguments)],
            stderr=subprocess.PIPE,
            text=True,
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
        self.process.terminate()
        return self.wait()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.client.close()
        self.process.kill()
        self.wait()
        self.process.stderr.close()


def served_here(model):
    from forerun.server.app import create_app

    return served_app(create_app(model), model.settings)


@contextlib.contextmanager
def served_app(app, settings):
    """Yields a client."""
    from forerun.server import listener

    with listener.listen(settings) as socket, client_for(listener.address(socket)) as client:
        server = listener.make_server(app)
        thread = threading.Thread(target=server.run, args=([socket],))
        thread.start()
        try:
            yield client
        finally:
            server.should_exit = True
            thread.join()
