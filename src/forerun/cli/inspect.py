"""`forerun inspect`."""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from dataclasses import asdict, is_dataclass, replace
from typing import TYPE_CHECKING, Annotated, Any, cast

import typer

from forerun.cli import terminal
from forerun.cli.flags import Json, with_settings
from forerun.config import parsers
from forerun.config.settings import Settings
from forerun.contracts.errors import ModelError, SettingsError

if TYPE_CHECKING:
    from forerun.loading.embedding import EmbeddingPlan
    from forerun.loading.plan import LoadPlan
    from forerun.models.files import ModelFiles

MAX_DISTINCT = 7
PADDING = 1.02
"""Weights that grow by no more than this in memory do not count as widened."""


@with_settings("Model", "Speculation", "Batching")
def inspect(
    settings: Settings,
    named: Annotated[str | None, typer.Argument(metavar="[MODEL]", help="The same as -m.")] = None,
    as_json: Json = False,
) -> None:
    """Describe a model and its memory needs, without loading it or downloading its weights."""
    from forerun.loading.opening import open_plan

    if named is not None:
        try:
            settings = replace(settings, model=parsers.source(named))
        except ValueError as problem:
            raise SettingsError(f"the model {problem}, not {named!r}") from None
    with terminal.ProgressDisplay() as progress:
        report = _report(open_plan(settings, progress, headers_only=True))
    if as_json:
        terminal.write_json(report)
    else:
        terminal.write_table(_lines(report), "<<")


def _summary(config: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Flat. What is given for each layer shows as its distinct values, and longer tables not at all."""
    for key, value in config.items():
        if key == "device":  # a layer's state is placed later
            continue
        value = asdict(value) if is_dataclass(value) else value  # type: ignore[arg-type]
        if isinstance(value, dict):
            yield from _summary(value, f"{prefix}{key}.")
        elif not isinstance(value, tuple | list | frozenset):
            yield prefix + key, value
        elif len(set(value)) <= MAX_DISTINCT:
            yield prefix + key, sorted(set(value))


def _tokenizer(source: "ModelFiles") -> dict[str, Any]:
    try:
        tokenizer = source.tokenizer
    except ModelError as error:
        return {"error": str(error)}
    return {
        "kind": tokenizer.kind,
        "tokens": tokenizer.size,
        "adds_bos": tokenizer.add_bos,
        "stop_tokens": [
            {"id": token, "text": tokenizer.decode([token], controls=True)}
            for token in sorted(tokenizer.stop_ids)
        ],
        "chat_template": tokenizer.chat_template is not None,
    }


def _memory(plan: "LoadPlan | EmbeddingPlan") -> dict[str, Any]:
    """For the context that loading would choose. What it would refuse is still described."""
    from forerun.loading import memory

    trained, available = plan.source.architecture.max_context, plan.available()[0]
    if split := getattr(plan, "split", None):
        devices = [
            {"device": each.card or "cpu", **asdict(needs), "total": needs.total, "available": each.available}
            for each, needs in split.used
        ]
        placement = {"summary": str(split), "flags": split.flags, "devices": devices}
        first = {key: value for key, value in devices[0].items() if key != "device"}
        largest = cast("LoadPlan", plan).largest_context(trained)
        return {
            "context": split.context,
            **first,
            "fits": split.fits,
            "largest_context": largest,
            "placement": placement,
        }
    context = plan.usual_context
    if not plan.settings.context:
        context = memory.largest_context(plan.needs, available, context) or context
    needs = plan.needs(context)
    return {
        "context": context,
        **asdict(needs),
        "total": needs.total,
        "available": available,
        "fits": needs.total <= available,
        "largest_context": memory.largest_context(plan.needs, available, trained),
        "placement": None,
    }


def _rollback(plan: "LoadPlan") -> dict[str, Any] | None:
    """Bytes for one sequence."""
    from forerun.contracts.policy import Rollback
    from forerun.contracts.state import Recurrence

    if not plan.rollback:
        return None
    modes = {
        "journal": Rollback("journal"),
        "checkpoint, F16": Rollback("checkpoint"),
        "checkpoint, F32": Rollback("checkpoint", f32=True),
        "replay": Rollback("replay"),
    }
    return {
        **plan.rollback._asdict(),
        "state": plan.recurrent_bytes(Recurrence(states=1)),
        "logs": {
            name: plan.recurrent_bytes(mode.storage(1)._replace(states=0)) for name, mode in modes.items()
        },
    }


def _widening(plan: "LoadPlan | EmbeddingPlan", kind: str) -> float:
    """What weights of this type take on the backend, over what they take in the file."""
    sample = replace(plan.source.architecture.weights["token_embd.weight"], kind=kind, shape=(8192, 4096))
    with closing(plan.new_backend()) as backend:
        backend.matrix(sample)
        return round(backend.weight_bytes() / sample.nbytes, 2)


def _report(plan: "LoadPlan | EmbeddingPlan") -> dict[str, Any]:
    from forerun.loading.plan import LoadPlan

    if isinstance(plan, LoadPlan):
        config, mtp = plan.source.architecture.config.summary(), bool(plan.source.architecture.mtp)
        rollback, embedding = _rollback(plan), None
    else:
        config, mtp = plan.source.architecture.summary, False
        rollback, embedding = None, asdict(plan.source.pipeline)
    source = plan.source
    architecture, checkpoint = source.architecture, source.checkpoint
    tensors: Counter[str] = Counter()
    sizes: Counter[str] = Counter()
    for tensor in architecture.weights.values():
        tensors[tensor.kind] += 1
        sizes[tensor.kind] += tensor.nbytes
    return {
        "name": source.name,
        "path": str(checkpoint.path),
        "format": checkpoint.format,
        "architecture": architecture.name,
        "parameters": sum(math.prod(tensor.shape) for tensor in architecture.weights.values()),
        "vocab_size": architecture.vocab_size,
        "max_context": architecture.max_context,
        "config": dict(_summary(config)),
        "rounded_to": checkpoint.quant,
        "types": {
            kind: {"tensors": tensors[kind], "bytes": size, "widening": _widening(plan, kind)}
            for kind, size in sizes.most_common()
        },
        "tokenizer": _tokenizer(source),
        "mtp": mtp,
        "memory": _memory(plan),
        "rollback": rollback,
        "embedding": embedding,
    }


def _widened(sizes: dict[str, Any]) -> str:
    from forerun.util.memory import format_bytes

    factor: float = sizes["widening"]
    return f"; widened {factor:.2f}x, to {format_bytes(round(factor * sizes['bytes']))}" * (factor > PADDING)


def _lines(report: dict[str, Any]) -> list[tuple[str, str]]:
    from forerun.util.memory import format_bytes

    tokenizer, memory = report["tokenizer"], report["memory"]
    lines = [
        ("Model", report["name"]),
        ("  path", report["path"]),
        ("  format", report["format"]),
        ("Architecture", report["architecture"]),
        ("  parameters", f"{report['parameters']:,}" + ", and an MTP head" * report["mtp"]),
        *((f"  {key}", str(value)) for key, value in report["config"].items() if value not in (None, [])),
        ("Weights", f"rounded to {report['rounded_to']}" if report["rounded_to"] else "as stored"),
        *(
            (f"  {kind}", f"{format_bytes(each['bytes'])} in {each['tensors']} tensors{_widened(each)}")
            for kind, each in report["types"].items()
        ),
    ]
    if "error" in tokenizer:
        lines.append(("Tokenizer", tokenizer["error"]))
    elif embedding := report["embedding"]:
        lines += [
            ("Tokenizer", f"{tokenizer['kind']}, {tokenizer['tokens']} tokens"),
            (
                "Embeddings",
                f"{embedding['pooling']} pooling" + ", scaled to length 1" * embedding["normalised"],
            ),
        ]
    else:
        lines += [
            ("Tokenizer", f"{tokenizer['kind']}, {tokenizer['tokens']} tokens"),
            ("  adds BOS", "yes" if tokenizer["adds_bos"] else "no"),
            ("  stops at", ", ".join(f"{each['text']} ({each['id']})" for each in tokenizer["stop_tokens"])),
            ("  chat template", "yes" if tokenizer["chat_template"] else "none (use --raw-prompt)"),
        ]
    if rollback := report["rollback"]:
        logs = rollback["logs"] if any(rollback["logs"].values()) else {}  # rings have none
        mode = rollback["mode"] if logs else "nothing to undo"
        lines += [
            ("Rollback", f"{mode}; for each sequence, with {rollback['rows']} rows a step:"),
            (
                "  state",
                f"{format_bytes(rollback['state'])}, as is each of {rollback['snapshots']} snapshots",
            ),
            *((f"  {name}", format_bytes(size)) for name, size in logs.items()),
        ]
    context = f"with a full context of {memory['context']}"
    if placement := memory["placement"]:
        lines += [("Placement", placement["summary"]), ("  pinned by", placement["flags"])]
        for each in placement["devices"]:
            lines += _memory_lines(each, f"on {each['device']}, {context}")
    else:
        lines += _memory_lines(memory, context)
    return [
        *lines,
        ("  largest context", f"{memory['largest_context']} of the {report['max_context']} trained"),
    ]


def _memory_lines(memory: dict[str, Any], heading: str) -> list[tuple[str, str]]:
    from forerun.util.memory import format_bytes

    parts = {"weights": "weights", "key_values": "K/V", "recurrent": "recurrent state"}
    parts |= {"drafter": "drafter", "cached_experts": "cached experts", "scratch": "scratch"}
    verdict = "fits" if memory["total"] <= memory["available"] else "does not fit"
    return [
        ("Memory", f"{format_bytes(memory['total'])} {heading}"),
        *((f"  {label}", format_bytes(memory[key])) for key, label in parts.items() if memory[key]),
        ("  available", f"{format_bytes(memory['available'])}: {verdict}"),
    ]
