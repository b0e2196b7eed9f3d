"""`forerun pull`, `list` and `rm`: the models on this machine."""

import sys
import time
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Annotated, Any

import typer

from forerun.cli import terminal
from forerun.cli.completion import model_names, stored_names
from forerun.cli.flags import Json
from forerun.contracts.errors import ModelError, SettingsError

if TYPE_CHECKING:
    from forerun.weights.removal import Removal
    from forerun.weights.store import StoredModel

_AGES = (("year", 365 * 86400), ("month", 30 * 86400), ("day", 86400), ("hour", 3600), ("minute", 60))


def pull(
    models: Annotated[
        list[str],
        typer.Argument(
            metavar="MODEL",
            autocompletion=model_names,
            help="A short name, owner/repo[:QUANT], or a URL on the hub.",
        ),
    ],
    drafter: Annotated[
        bool, typer.Option("--download-drafter/--no-download-drafter", help="Also fetch the model's drafter.")
    ] = True,
) -> None:
    """Download a model and its drafter."""
    from forerun.models.embedding.source import vet_embedding
    from forerun.util.memory import format_bytes
    from forerun.weights import pulling

    for name in models:
        with terminal.ProgressDisplay() as progress:
            model = pulling.pull(name, progress, drafter, vet_embedding)
        terminal.write(f"{model.name} is ready ({model.type}, {format_bytes(model.weight_bytes)})\n")


def list_models(
    suggest: Annotated[
        bool, typer.Option("--suggest", help="Name good models that fit this machine, with their speed.")
    ] = False,
    everything: Annotated[
        bool, typer.Option("--all", help="Also show drafters, and models that Forerun cannot run.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Show the models on this machine, with those of Ollama, LM Studio and llama.cpp."""
    if suggest:
        from forerun.cli.suggest import show_suggestions

        return show_suggestions(as_json)

    from forerun.util.memory import format_bytes
    from forerun.weights.removal import plan_leftovers
    from forerun.weights.store import stored_models

    found = [_record(model) for model in stored_models(drafters=True)]
    records = [record for record in found if everything or not (record["problem"] or record["is_drafter"])]
    if as_json:
        for record in records:
            terminal.write_json(record)
        return None
    rows = [
        (
            record["name"],
            record["type"],
            format_bytes(record["size"]),
            _drafter_cell(record),
            _age(record["last_used"]),
            record["source"],
        )
        for record in records
    ]
    if rows:
        terminal.write_table([("NAME", "TYPE", "SIZE", "DRAFTER", "LAST USED", "FROM"), *rows], "<<><<<")
    else:
        terminal.note("There are no models yet. `forerun list --suggest` names some that fit this machine.")
    if hidden := len(found) - len(records):
        terminal.note(f"--all also shows drafters, and models that cannot run ({hidden} more).")
    if unused := plan_leftovers().nbytes:
        terminal.note(f"`forerun rm --unused` frees {format_bytes(unused)} of caches that no model uses.")
    return None


def _record(model: "StoredModel") -> dict[str, Any]:
    record = {**asdict(model), "path": str(model.path), "size": model.size}
    usual = {"drafter": None, "drafter_stored": False, "embedding": False, "problem": None}
    return record | usual | _opened(model)


def _opened(model: "StoredModel") -> dict[str, Any]:
    """What only the model's header can say."""
    from forerun.drafters.dspark.trained import trained_for
    from forerun.models import read_architecture
    from forerun.models.embedding.source import EmbeddingSource, embeds
    from forerun.weights.catalogue import entry_for
    from forerun.weights.drafter_search import find_drafter
    from forerun.weights.source import open_checkpoint

    if model.is_drafter:
        return {}
    try:
        checkpoint = replace(open_checkpoint(model.path, headers_only=True), name=model.name)
        if embeds(checkpoint):
            weights = EmbeddingSource(replace(checkpoint, quant=None)).architecture.weights.values()
            stored = max(weights, key=lambda tensor: tensor.nbytes).kind
            return {"embedding": True, "type": stored if model.type == "unknown" else model.type}
        architecture, offer = read_architecture(checkpoint), find_drafter(checkpoint)
    except ModelError as error:
        return {"problem": str(error)}
    if any(trained_for(architecture)):
        return {"drafter": "trained here", "drafter_stored": True}
    if offer and offer.path:
        return {"drafter": offer.name, "drafter_stored": True}
    if architecture.mtp or ((entry := entry_for(checkpoint)) and entry.shipped_drafter):
        return {"drafter": "built in", "drafter_stored": True}
    return {"drafter": offer and offer.name}


def _drafter_cell(record: dict[str, Any]) -> str:
    if record["embedding"]:
        return "(embeds)"
    if record["is_drafter"] or record["problem"]:
        return "(is a drafter)" if record["is_drafter"] else "(cannot run)"
    return (
        f"{record['drafter']}{'' if record['drafter_stored'] else ' (not pulled)'}"
        if record["drafter"]
        else "-"
    )


def _age(moment: float | None) -> str:
    if moment is None:
        return "never"
    for unit, seconds in _AGES:
        if (count := int((time.time() - moment) // seconds)) > 0:
            return f"{count} {unit}{'s' * (count > 1)} ago"
    return "just now"


def remove(
    models: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="MODEL",
            autocompletion=stored_names,
            help="As `forerun list` names it.",
            show_default=False,
        ),
    ] = None,
    unused: Annotated[
        bool, typer.Option("--unused", help="Remove the caches of models that are gone.")
    ] = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False,
) -> None:
    """Remove a model with its caches, and its drafter unless another model uses that."""
    from forerun.weights.removal import plan_leftovers, plan_removal

    if not models and not unused:
        raise SettingsError("name a model to remove, or give --unused")
    names = {plan_removal(name).name: name for name in models or ()}  # a wrong name stops all before any goes
    for name in names.values():
        _confirm_and_remove(plan_removal(name), yes)
    if unused:
        _confirm_and_remove(plan_leftovers(), yes)


def _confirm_and_remove(removal: "Removal", yes: bool) -> None:
    from forerun.util.memory import format_bytes

    what = f"the caches of {removal.name}" if removal.kept else removal.name
    what += f" and its drafter {removal.drafter}" if removal.drafter else ""
    size = format_bytes(removal.nbytes)
    if removal.kept:
        terminal.note(f"note: {removal.kept}")
    if not removal.paths:
        terminal.write("There is nothing to remove.\n")
        return
    if not yes:
        print(
            terminal.neutralise(f"Remove {what}, and free {size}? [y/N] "),
            end="",
            file=sys.stderr,
            flush=True,
        )
        answer = sys.stdin.readline() if sys.stdin else ""
        if not answer:
            print(file=sys.stderr)
            raise SettingsError("nobody answered, so nothing was removed; give --yes")
        if answer.strip().lower() not in ("y", "yes"):
            terminal.note("Nothing was removed.")
            return
    removal.carry_out()
    terminal.write(f"Removed {what}, and freed {size}.\n")
