"""`forerun bench roofline`."""

import statistics
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from forerun.cli import terminal
from forerun.cli.bench import common
from forerun.cli.flags import Json
from forerun.config import parsers
from forerun.config.settings import Settings
from forerun.contracts.errors import CapacityError, ModelError, SettingsError

if TYPE_CHECKING:
    from forerun.bench.sizes import Bits
    from forerun.bench.traffic import ModelSize
    from forerun.contracts.progress import Progress
    from forerun.loading.plan import LoadPlan

DEPTH = 128
_BITS = parsers.number(0.5, 32)


@common.with_bench_settings("Model")
def roofline(
    settings: Settings,
    depth: Annotated[
        int | None,
        typer.Option(min=1, max=2**31, metavar="N", help=f"Tokens of context. Default: --ctx, or {DEPTH}."),
    ] = None,
    bandwidth: Annotated[
        str | None, typer.Option(metavar="GB/s", help="Measure nothing, and predict for this bandwidth.")
    ] = None,
    bits: Annotated[
        str | None, typer.Option(metavar="X", help="Bits a weight, for a config.json. Default: as --quant.")
    ] = None,
    expert_bits: Annotated[
        str | None, typer.Option(metavar="X", help="The same for routed experts. Default: as --bits.")
    ] = None,
    repeats: Annotated[
        int, typer.Option(min=1, max=common.MAX_REPEATS, metavar="N", help="Rounds of probes and steps.")
    ] = 12,
    probe_mb: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="MiB that a probe reads. Default: 1024 or more.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Find the floor that memory bandwidth puts under a token, and how near a step comes to it.

    For a model that cannot run here, such as a config.json or a GGUF's header, it predicts the floor.
    """
    given = common.checked("--bandwidth", parsers.number(0.001, 1e9), bandwidth)
    dense, experts = (
        common.checked("--bits", _BITS, bits),
        common.checked("--expert-bits", _BITS, expert_bits),
    )
    depth = depth or settings.context or DEPTH

    from forerun.bench import record, sizes
    from forerun.bench import roofline as bench
    from forerun.bench.driving import without_drafters
    from forerun.bench.sizes import Bits
    from forerun.loading.backends import choose_backend

    quant = settings.quant or settings.model.rpartition(":")[2].lower()
    widths = Bits(dense, dense, dense) if dense else Bits.of(quant)
    widths = widths._replace(experts=experts or widths.experts)
    if (dense or experts) and settings.model.lower().endswith(".gguf"):
        raise SettingsError("--bits and --expert-bits are for a config.json; a GGUF has its own types")
    readings, cache = bench.Readings([], []), 0
    with terminal.ProgressDisplay() as progress:
        if given or dense or experts or sizes.is_config(settings.model):
            plan, model = None, sizes.described_size(settings.model, widths, progress)
        else:
            loading = replace(without_drafters(settings), context=bench.context_needed(depth, repeats))
            plan, model = _plan_if_it_runs(loading, widths, progress)
        if not given:
            loaded = plan and plan.load(progress)
            with closing(loaded.backend if loaded else choose_backend(settings)()) as backend:
                cache = record.largest_cache() if backend.name in ("cpu", "reference") else 0
                size = bench.probe_bytes(probe_mb, cache, backend)
                if loaded:
                    readings = bench.measure(loaded, depth, size, repeats, progress)
                else:
                    backend.load(progress)
                    readings = bench.read_bandwidth(backend, size, repeats, progress)

    traffic = model.traffic(depth, settings.kv_types)
    found = bench.Roofline(traffic, given * 1e9, None) if given else bench.Roofline.of(traffic, readings)
    setup = record.setup_of_plan(plan) if plan else record.setup_of(settings, {"name": model.name}, not given)
    report = {
        "depth": depth,
        "parameters": model.parameters,
        "stored_bytes": model.stored,
        "weight_bytes": traffic.weights,
        **{f"{part}_bytes": nbytes for part, nbytes in traffic._asdict().items()},
        "bytes": traffic.total,
        "bandwidth_gbs": found.bandwidth / 1e9,
        "probes_gbs": [each / 1e9 for each in readings.bandwidths],
        "floor_ms": 1000 * found.floor,
        "floor_tps": 1 / found.floor,
        "step_ms": found.step and 1000 * found.step,
        "gen_tps": found.step and 1 / found.step,
        "share": found.share,
        "lever": found.lever(cache),
        "setup": setup,
    }
    if as_json:
        terminal.write_json(report)
    else:
        common.write_heading(common.setup_lines(setup)[: 1 if given else None])
        terminal.write_table(_lines(report), "<><")
        terminal.write(f"\n{report['lever']}\n")


def _plan_if_it_runs(
    settings: Settings, bits: "Bits", progress: "Progress"
) -> tuple["LoadPlan | None", "ModelSize"]:
    from forerun.bench import sizes
    from forerun.loading.plan import LoadPlan

    try:
        plan = LoadPlan(settings, progress, headers_only=True)
        if plan.source.checkpoint.remote:
            terminal.note(f"note: this is only a prediction; to measure it, forerun pull {settings.model}")
            return None, sizes.loaded_size(plan.source)
        _ = plan.context
    except (ModelError, CapacityError) as error:
        if isinstance(error, CapacityError) or Path(settings.model).exists():
            with suppress(ModelError):
                model = sizes.described_size(settings.model, bits, progress)
                terminal.note(f"note: this is only a prediction, as the model cannot run here: {error}")
                return None, model
        raise
    return plan, sizes.loaded_size(plan.source)


def _size(nbytes: int) -> str:
    return f"{nbytes / 1e9:.2f} GB" if nbytes >= 1e9 else f"{nbytes / 1e6:.1f} MB"


def _lines(report: dict[str, Any]) -> list[tuple[str, str, str]]:
    parts = {"dense": "dense weights", "experts": "routed experts", "key_values": "K/V"}
    parts |= {"recurrent": "recurrent state"}
    parameters = report["parameters"]
    stored = f"{parameters:,} parameters, {8 * report['stored_bytes'] / parameters:.2f} bits each"
    lines = [
        ("Weights", _size(report["stored_bytes"]), stored),
        ("A token reads", _size(report["bytes"]), f"after {report['depth']:,} tokens of context"),
        *((f"  {label}", _size(n), "") for part, label in parts.items() if (n := report[f"{part}_bytes"])),
    ]
    origin = "as given"
    if probes := report["probes_gbs"]:
        usual, worst = statistics.median(probes), min(probes)
        origin = f"the best of {len(probes)} rounds; median {usual:,.1f}, worst {worst:,.1f}"
    lines += [
        ("Bandwidth", f"{report['bandwidth_gbs']:,.1f} GB/s", origin),
        ("Floor", f"{report['floor_ms']:.2f} ms", f"{report['floor_tps']:,.1f} t/s"),
    ]
    if report["share"]:
        speed = report["share"] * report["bandwidth_gbs"]
        reached = f"{speed:,.1f} GB/s, which is {speed / statistics.median(probes):.0%} of the median round's"
        lines += [
            ("Measured step", f"{report['step_ms']:.2f} ms", f"{report['gen_tps']:,.1f} t/s, the median"),
            ("Share reached", f"{report['share']:.0%}", reached),
        ]
    return lines
