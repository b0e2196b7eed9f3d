import argparse
import sys
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from tools import gpu_figures
from tools.gpu_figures.programs import llama_bench, sweep
from tools.gpu_figures.record import Figure, Record
from tools.gpu_figures.worker import FatalError, PartError, Worker

PLAIN = ["decode", "rows", "prefill", "deep"]
USUAL = {
    "large": ["probe", *PLAIN, "peer", "decode", "prefill", "cycle", "long", "rollback", "sweep"],
    "v4": [*PLAIN, "cycle", "profile", "peer"],
    "small": ["decode", "peer", "decode", "identity", "speculation", "trees", "concurrency", "divergence"],
}
PARTS = {model: {*parts} for model, parts in USUAL.items()}
PARTS["large"].add("profile")
PARTS["v4"].add("long")
NEEDS = {"peer": "llama_bench", "identity": "fixture", "divergence": "baseline"}
NUMBERS = {
    "sequences": (1, "that the large models have room for"),
    "longest": (
        65536,
        "the last context of `long` and `sweep`; `deep` has half of it, or a sixteenth for V4",
    ),
    "prompt": (2048, "tokens to prefill"),
    "tokens": (256, "of the small model's replies"),
    "rounds": (3, "of each timing"),
    "limit": (240, "seconds after which a part is given up"),
}


def chosen_parts(options: argparse.Namespace) -> list[tuple[str, str]]:
    """A part that lacks a file is left out, unless it was asked for by its whole name."""
    chosen = []
    for word in options.only.split(","):
        model, _, part = word.partition(".") if word.split(".")[0] in USUAL else ("", "", word)
        found = [
            (each, name)
            for each in ([model] if model else USUAL)
            for name in (PLAIN if part == "plain" else [part] if part else USUAL[each])
            if name in PARTS[each] and (each != "small" or part != "plain")
        ]
        if not word or not found:
            known = "; ".join(f"{each} has {', '.join(sorted(names))}" for each, names in PARTS.items())
            raise ValueError(f"--only: there is no {word!r}: {known}")
        for each, name in found:
            lacking = [flag for flag in (each, NEEDS.get(name, each)) if not getattr(options, flag)]
            if lacking and model and part:
                raise ValueError(f"{word} needs --{lacking[0].replace('_', '-')}")
            chosen += [] if lacking else [(each, name)]
    return chosen


def read_options() -> tuple[argparse.Namespace, list[tuple[str, str]]]:
    usual = "\n".join(f"  {model}: {', '.join(parts)}" for model, parts in USUAL.items())
    parser = argparse.ArgumentParser(
        prog="python -m tools.gpu_figures",
        description=gpu_figures.__doc__,
        epilog=f"The usual parts:\n{usual}\nAlso large.profile, v4.long, and plain for {', '.join(PLAIN)}.",
        formatter_class=argparse.RawTextHelpFormatter,
    )
    files = *USUAL, "llama-bench", "fixture", "unquantized", "text"
    for name in *files, "baseline":
        parser.add_argument(f"--{name}", metavar="FILE")
    for name, (default, meaning) in NUMBERS.items():
        parser.add_argument(
            f"--{name}", type=int, default=default, metavar="N", help=f"{meaning} ({default})"
        )
    parser.add_argument("--only", default=",".join(USUAL), metavar="PARTS", help="default: %(default)s")
    parser.add_argument("--peer-flags", default="", metavar="TEXT", help="more for llama-bench")
    parser.add_argument("--json", type=Path, metavar="FILE", help="add a line to it for each figure")
    options = parser.parse_args()
    for name in files:
        if (path := getattr(options, name.replace("-", "_"))) and not Path(path).exists():
            parser.error(f"--{name}: {path} does not exist")
    for name in NUMBERS:
        if getattr(options, name) < (least := {"longest": 64, "tokens": 2}.get(name, 1)):
            parser.error(f"--{name} must be at least {least}")
    if (
        options.baseline
        and not Path(options.baseline).exists()
        and not (options.unquantized and options.text)
    ):
        parser.error(f"{options.baseline} does not exist; --unquantized and --text would make it")
    if options.json and not options.json.parent.is_dir():
        parser.error(f"--json: {options.json.parent} is not a folder")
    try:
        parts = chosen_parts(options)
    except ValueError as error:
        parser.error(str(error))
    if not parts and not (options.baseline and options.unquantized):
        parser.error("no part has the files that it needs")
    return options, parts


class Run:
    """Has one model on the card at a time, and V4 never beside llama.cpp's copy."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.record = options, Record(options.json)
        self._worker: Worker | None = None
        self._unloadable: set[str] = set()

    def release(self) -> None:
        if self._worker:
            self._worker.close()
        self._worker = None

    def measure(self, model: str, part: str) -> None:
        if self._worker and (
            self._worker.model != model or part == "sweep" or (model, part) == ("v4", "peer")
        ):
            self.release()
        try:
            for figure in self._figures(model, part):
                self.record.add(model, part, figure)
        except (PartError, OSError) as error:
            self.record.fail(model, part, str(error))
            if isinstance(error, FatalError) or (model in self._unloadable and part != "peer"):
                self.release()

    def _figures(self, model: str, part: str) -> Iterator[Figure]:
        options = self.options
        if part == "peer":
            deep = {"large": [options.longest // 2], "v4": [options.longest // 16]}.get(model, [])
            yield from llama_bench(getattr(options, model), [0, *deep], options)
            return
        if part == "sweep":
            yield from sweep(options.large, options)
            return
        if model in self._unloadable:
            raise PartError("the model did not load")
        if not self._worker:
            self._worker = Worker(model, options)
            self._unloadable.add(model)
            yield from self._worker.run("load")
            self._unloadable.remove(model)
        yield from self._worker.run(part)


def main() -> None:
    options, parts = read_options()
    if options.baseline and not Path(options.baseline).exists():
        from tools.gpu_figures.small import make_baseline

        make_baseline(options)
    run = Run(options)
    with tempfile.TemporaryDirectory() as options.folder, suppress(KeyboardInterrupt):
        try:
            for model, part in parts:
                run.measure(model, part)
        finally:
            run.release()
        sys.exit(f"failed: {', '.join(run.record.failures)}" if run.record.failures else 0)
    sys.exit(130)


if __name__ == "__main__":
    main()
