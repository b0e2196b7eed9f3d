"""Replicas that say what a test wants, and what a test can see of a cluster's processes."""

import ipaddress
import json
from collections.abc import MutableSequence
from contextlib import suppress
from pathlib import Path

import psutil

from forerun.server.cluster.deployment import RayReplica
from tests.support.scripted import Scripted


class SharedList(MutableSequence):
    """In a file, so that the test and both replicas see the same."""

    def __init__(self, path):
        self.path = path

    def _items(self):
        return json.loads(self.path.read_text()) if self.path.exists() else []

    def _change(self, method, *arguments):
        method(items := self._items(), *arguments)
        self.path.write_text(json.dumps(items))

    def __len__(self):
        return len(self._items())

    def __getitem__(self, index):
        return self._items()[index]

    def __setitem__(self, index, value):
        self._change(list.__setitem__, index, value)

    def __delitem__(self, index):
        self._change(list.__delitem__, index)

    def insert(self, index, value):
        self._change(list.insert, index, value)


def script_in(folder):
    return {name: SharedList(Path(folder).parent / name) for name in ("lines", "prompts")}


class ScriptedReplica(RayReplica):
    def __init__(self, settings, report):
        super().__init__(settings, report)
        vars(Scripted(self.model)).update(script_in(settings.model))


def family(pid):
    process = psutil.Process(pid)
    return [process, *process.children(recursive=True)]


def addresses_beyond_loopback(pid):
    """Those that this process and its descendants listen on, or are connected to."""
    found = []
    for process in family(pid):
        with suppress(psutil.NoSuchProcess):
            for connection in process.net_connections():
                for end in filter(None, (connection.laddr, connection.raddr)):
                    if not ipaddress.ip_address(end.ip.removeprefix("::ffff:")).is_loopback:
                        found.append((process.name(), connection.status, end))
    return found
