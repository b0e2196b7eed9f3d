"""The first stage of `forerun bench tune` on a GPU: launch shapes."""

from collections.abc import Sequence
from contextlib import closing
from typing import TYPE_CHECKING, Any

from forerun.backends.gpu import DRIVER_FILES
from forerun.cli import terminal
from forerun.contracts.progress import Progress

if TYPE_CHECKING:
    from forerun.bench.launches import Trial
    from forerun.loading.plan import LoadPlan


def apply_to(plan: "LoadPlan") -> bool:
    with closing(plan.new_backend()) as backend:
        return backend.name in DRIVER_FILES


def winners(trials: Sequence["Trial"]) -> dict[str, str]:
    return {trial.setting: trial.choice for trial in trials if trial.chosen}


def tune(
    plan: "LoadPlan", progress: Progress, json_setup: dict[str, Any] | None, save: bool
) -> list["Trial"]:
    """Saves at once, so that the later stages run with the winners."""
    from forerun.backends.gpu import tuned
    from forerun.backends.gpu.backend import GpuBackend
    from forerun.bench.launches import tune_launches

    if save:
        tuned.read_cards()  # a file that cannot be added to is refused before the slow part
    trials = []
    with closing(GpuBackend()) as backend:
        for trial in tune_launches(backend, plan.source.architecture, progress):
            trials.append(trial)
            if json_setup:
                terminal.write_json({"stage": "launches"} | trial._asdict() | {"setup": json_setup})
        if save and winners(trials):
            tuned.save_choices(backend.device.card, winners(trials))
            terminal.note(f"saved in {tuned.tuning_file()}")
    return trials


def write_table(trials: Sequence["Trial"]) -> None:
    table = [("launch shape", "tried", "speed-up", "")]
    for setting, choice, speed_up, chosen, fault in trials:
        table.append((setting, choice, "" if fault else f"{speed_up:.3f}x", fault or "chosen" * chosen))
    terminal.write_table(table, "<<><")
    terminal.write("\n" if winners(trials) else "\nThe launch shapes in use are the fastest.\n\n")
