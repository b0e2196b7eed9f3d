"""`forerun list --suggest`: the catalogue's models that fit this machine, and their speed on it."""

from contextlib import closing
from typing import Any

from forerun.bench import record, roofline
from forerun.cli import terminal
from forerun.config.settings import Settings
from forerun.loading.backends import choose_backend
from forerun.models.registry import FAMILIES
from forerun.util.memory import format_bytes
from forerun.weights import catalogue, store

PROBE_ROUNDS = 3

CONTEXT_SHARE, CONTEXT_BYTES = 0.1, 1 << 29
"""Room for some thousands of tokens and a step's scratch: a share of the weights, and a minimum."""


def suggestions(memory: int, bandwidth: float) -> list[dict[str, Any]]:
    """The largest first. `bandwidth` is in bytes a second."""
    found = []
    for entry in sorted(catalogue.entries(), key=lambda entry: -entry.parameters):
        needed = round((1 + CONTEXT_SHARE) * entry.nbytes + entry.drafter_gb * 1e9 + CONTEXT_BYTES)
        if entry.suggest and entry.architecture in FAMILIES and needed <= memory:
            found.append(
                {
                    "name": entry.names[0],
                    "source": entry.source,
                    "memory_bytes": needed,
                    "floor_tps": bandwidth / entry.bytes_read,
                    "drafter": "built in" if entry.shipped_drafter else entry.drafter,
                    "stored": store.find_stored(entry.names[0]) is not None,
                }
            )
    return found


def _measure() -> tuple[str, int, float]:
    """The backend that a run would choose, its free memory, and its bandwidth."""
    with terminal.ProgressDisplay() as progress, closing(choose_backend(Settings.resolve({}))()) as backend:
        memory = backend.available_bytes()
        cache = 0 if backend.capabilities.own_memory else record.largest_cache()
        size = roofline.probe_bytes(None, cache, backend)
        backend.load(progress)
        readings = roofline.read_bandwidth(backend, size, PROBE_ROUNDS, progress)
        return backend.describe(), memory, max(readings.bandwidths)


def show_suggestions(as_json: bool) -> None:
    device, memory, bandwidth = _measure()
    found = suggestions(memory, bandwidth)
    if as_json:
        for each in found:
            terminal.write_json(each)
        return
    terminal.write(f"{device} has {format_bytes(memory)} free, and reads {bandwidth / 1e9:,.0f} GB/s.\n\n")
    if not found:
        terminal.write("No model of the catalogue fits in that.\n")
        return
    rows = [
        (
            each["name"],
            format_bytes(each["memory_bytes"]),
            f"{each['floor_tps']:,.1f} t/s",
            each["drafter"] or "-",
            "yes" if each["stored"] else "",
        )
        for each in found
    ]
    terminal.write_table([("NAME", "MEMORY", "SPEED", "DRAFTER", "STORED"), *rows], "<>><<")
    terminal.write(
        "\nSPEED is the most that this bandwidth allows without speculation; a drafter multiplies it.\n"
        "Start one with `forerun run NAME`.\n"
    )
