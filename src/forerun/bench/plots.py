"""The benchmarks' figures. This module needs the `plot` extra."""

import textwrap
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from forerun.bench.compare import Result
from forerun.bench.rows import RowTiming
from forerun.bench.sweep import Frontier
from forerun.util.files import replacing

PLAIN = "#777777"

POSITIONS = 16
"""Of a draft. Later ones are too rarely verified to show."""

LEGEND_CHARACTERS = 110

_STYLE = {
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.axisbelow": True,
    "axes.grid": True,
    "axes.grid.axis": "y",
    "grid.color": "#e4e4e4",
    "legend.frameon": False,
    "font.size": 9,
    "text.parse_math": False,  # names come from users' files
}


@contextmanager
def _panels(path: Path, caption: Sequence[str], widths: tuple[int, int] = (1, 1)) -> Iterator[Sequence[Axes]]:
    """Two, side by side, above the caption."""
    with rc_context(_STYLE):  # type: ignore[arg-type]
        figure = Figure(figsize=(9, 3.8), dpi=100, layout="constrained")
        panels = figure.subplots(1, 2, width_ratios=widths)
        yield list(panels)
        for panel in panels:
            panel.set_ylim(0, 1.06 * panel.get_ylim()[1])
        text = "\n".join(textwrap.fill(line, 150) for line in caption)
        figure.supxlabel(text, fontsize=7.5, color="#555555")
        with replacing(path) as temporary, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph")  # the font draws a box for a character that it lacks
            figure.savefig(temporary, format="png", metadata={"Description": text})


def _legend_above(panel: Axes) -> None:
    """Across the whole figure, in as many columns as the longest name leaves room for."""
    handles, names = panel.get_legend_handles_labels()
    columns = max(1, LEGEND_CHARACTERS // (max(map(len, names)) + 8))
    labels = [textwrap.fill(name, LEGEND_CHARACTERS - 8) for name in names]
    panel.figure.legend(handles, labels, loc="outside upper center", ncols=columns)


def plot_rows(path: Path, timings: Sequence[RowTiming], caption: Sequence[str]) -> None:
    rows, times = zip(*sorted(timings), strict=True)
    with _panels(path, caption) as (cost, rate):
        cost.plot(rows, times, "o-")
        cost.set(title="A step's time", ylabel="ms")
        rate.plot(rows, [1000 * count / ms for count, ms in zip(rows, times, strict=True)], "o-")
        rate.set(title="The speed if every draft were accepted", ylabel="rows a second")
        for panel in cost, rate:
            panel.set(xlabel="rows in the step", xlim=(0, None))
            panel.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 4, 8]))


def plot_sweep(path: Path, rows: Sequence[Frontier], caption: Sequence[str]) -> None:
    lengths = [row.ctx_tokens for row in rows]
    with _panels(path, caption) as (prefill, decoding):
        prefill.plot(lengths, [row.prefill_tps for row in rows], "o-", color=PLAIN)
        prefill.set_title("Prefill, of the tokens since the last point")
        decoding.plot(lengths, [row.gen_tps for row in rows], "o-", color=PLAIN, label="plain")
        if rows[0].spec_tps:
            decoding.plot(lengths, [row.spec_tps or 0 for row in rows], "o-", label="speculative")
            decoding.legend()
        decoding.set_title("Decoding")
        for panel in prefill, decoding:
            panel.set(xlabel="tokens of context", ylabel="tokens a second", xlim=(0, None))


def plot_spec(
    path: Path, baseline: str, results: Mapping[str, Mapping[str, Result]], caption: Sequence[str]
) -> None:
    """`results` go by side and then by family, with all the prompts together last."""
    first = next(iter(results.values()))
    width = 0.8 / (1 + len(results))
    with _panels(path, caption, (5, 3)) as (speed, accepted):
        speeds = [result.plain_tps for result in first.values()]
        noise = [result.plain_tps * (result.noise - 1) for result in first.values()]
        label = f"{baseline}, with the noise band"
        speed.bar(range(len(first)), speeds, width, yerr=noise, color=PLAIN, label=label)
        for number, (name, families) in enumerate(results.items(), 1):
            own, colour = list(families.values()), f"C{number - 1}"
            places = [place + number * width for place in range(len(own))]
            bars = speed.bar(places, [result.gen_tps for result in own], width, color=colour, label=name)
            marks = [f"{'' if result.significant else '~'}{result.speed_up:.1f}x" for result in own]
            speed.bar_label(bars, marks, fontsize=7, padding=1, rotation=90 if len(results) > 1 else 0)
            shares = own[-1].acceptance[:POSITIONS]
            accepted.plot(range(1, len(shares) + 1), shares, "o-", color=colour, markersize=4)
        ticks = [place + len(results) * width / 2 for place in range(len(first))]
        speed.set_xticks(ticks, [textwrap.shorten(family, 16, placeholder="...") for family in first])
        speed.set(title="Speed", ylabel="tokens a second")
        speed.margins(y=0.1)
        _legend_above(speed)
        accepted.set(title="Verified guesses that were accepted", xlabel="position in the draft", ylim=(0, 1))
        accepted.xaxis.set_major_locator(MaxNLocator(integer=True))
        accepted.yaxis.set_major_formatter(PercentFormatter(1))
