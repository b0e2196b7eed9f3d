"""Prints what `--profile` measured."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from forerun.cli import terminal

if TYPE_CHECKING:
    from forerun.generation.completion import Completion

TIMES = ("encode", "draft", "execute", "read", "total")


def as_record(completion: "Completion") -> dict[str, Any]:
    """The wall clocks are those behind `prefill_tps` and `gen_tps`, which the profile has no part in."""
    profile, stats = completion.profile, completion.stats
    assert profile
    return {
        "prompt": profile.prompt.as_dict(stats.prefill_seconds),
        "reply": profile.reply.as_dict(stats.gen_seconds),
    }


def note(completion: "Completion") -> None:
    stages = {name: stage for name, stage in as_record(completion).items() if stage["steps"]}
    rows = [("step", "drafts", "tokens", *(f"{part} ms" for part in TIMES))]
    for name, stage in stages.items():
        for number, step in enumerate(stage["steps"], 1):
            times = (f"{step[f'{part}_ms']:.3f}" for part in TIMES)
            rows.append((f"{name} {number}", str(step["drafts"]), str(step["tokens"]), *times))
    if "reply" in stages:
        tokens = _sum(stages["reply"], "tokens")
        times = (f"{_sum(stages['reply'], f'{part}_ms') / tokens:.3f}" for part in TIMES)
        rows.append(("a reply token", "", "", *times))
    _note_table(rows)
    for name, stage in stages.items():
        _note_ops(name, stage)


def _sum(stage: dict[str, Any], key: str) -> float:
    return float(sum(step[key] for step in stage["steps"]))


def _note_ops(name: str, stage: dict[str, Any]) -> None:
    steps, wall = len(stage["steps"]), stage["wall_ms"]

    def row(label: str, ms: float, nbytes: int = 0) -> tuple[str, ...]:
        read = (f"{nbytes / steps / 1e6:.2f}", f"{nbytes / ms / 1e6:.1f}") if nbytes and ms else ("", "")
        return label, f"{ms / steps:.3f}", f"{ms / wall:.1%}", *read

    nbytes = sum(op["bytes"] for op in stage["ops"])
    _note_table(
        [
            (f"{name}, by op", "ms a step", "share", "MB a step", "GB/s"),
            *(row(op["op"], op["ms"], op["bytes"]) for op in stage["ops"]),
            *(row(f"host: {part}", _sum(stage, f"{part}_ms")) for part in ("encode", "read")),
            row("host: profiling", _sum(stage, "total_ms") - sum(_sum(stage, f"{x}_ms") for x in TIMES[:-1])),
            row("sum of the parts", stage["parts_ms"], nbytes),
            row("wall clock", wall, nbytes),
        ]
    )


def _note_table(rows: Sequence[Sequence[str]]) -> None:
    for line in ("", *terminal.table_lines(rows, "<" + ">" * (len(rows[0]) - 1))):
        terminal.note(line)
