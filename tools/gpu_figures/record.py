"""Prints and saves each figure as it arrives, and sets it against llama.cpp's."""

import json
import time
from collections import defaultdict
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

OURS, THEIRS = "Forerun", "llama.cpp"


class Figure(NamedTuple):
    name: str
    value: float
    unit: str = ""
    note: str = ""
    side: str = OURS
    data: Any = None
    """Too much to print: single runs, or a whole profile."""

    @classmethod
    def of_runs(cls, name: str, runs: list[float], unit: str, note: str = "", side: str = OURS) -> "Figure":
        spread = f"{len(runs)} runs, {min(runs):.4g} to {max(runs):.4g}"
        return cls(name, median(runs), unit, "; ".join(filter(None, [spread, note])), side, runs)


class Record:
    def __init__(self, path: Path | None) -> None:
        self.failures: list[str] = []
        self._path, self._started = path, time.perf_counter()
        self._values: dict[tuple[str, ...], list[float]] = defaultdict(list)

    def add(self, model: str, part: str, figure: Figure) -> None:
        """A figure that was taken several times counts with its median in a ratio."""
        name, value, unit, note, side, _ = figure
        label = f"{model}{f', {side}' if side == THEIRS else ''}: {name}"
        text = f"{label}: {value:.5g} {unit}".rstrip() + (note if "\n" in note else note and f" ({note})")
        self._write(text, {"model": model, "part": part} | figure._asdict())
        self._values[model, name, side].append(value)
        ours, theirs = (self._values[model, name, each] for each in (OURS, THEIRS))
        if ours and theirs:
            ratio = median(ours) / median(theirs)
            self._write(
                f"{model}: {name}: {ratio:.3f} times llama.cpp's",
                {"model": model, "part": part, "name": name, "ratio": ratio},
            )

    def fail(self, model: str, part: str, error: str) -> None:
        self.failures.append(f"{model}.{part}")
        self._write(f"{model}.{part} FAILED: {error[-1500:]}", {"model": model, "part": part, "error": error})

    def _write(self, text: str, line: dict[str, Any]) -> None:
        seconds = time.perf_counter() - self._started
        print(f"[{seconds:3.0f} s] {text}", flush=True)
        if self._path:
            with self._path.open("a", encoding="utf-8") as file:
                file.write(json.dumps(line | {"seconds": round(seconds, 1)}) + "\n")
