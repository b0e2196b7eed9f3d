"""The one settings object. A value comes from a flag or argument, else a `FORERUN_*` variable, else
`forerun.toml`, else its default.

To add a setting, add a field to `Settings`: its flags, variable, file key and Python argument all follow.
`tools/settings_page.py` then brings docs/settings.md up to date.
"""

import difflib
import os
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

import platformdirs

from forerun.core import values
from forerun.core.errors import SettingsError
from forerun.core.policy import DEFAULT_ROLLBACK, DEFAULT_RULES, Policy, Rollback, Rules
from forerun.core.reading import read_text

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
FILE_NAME = "forerun.toml"
FILE_VERSION = 1
MAX_FILE_BYTES = 1 << 20

Group = Literal["Model", "Text", "Speculation", "Batching", "Cache", "Server", "Report"]
"""Commands take their flags by the group."""


class Row(NamedTuple):
    """How one setting is spelled and checked."""

    group: Group
    parse: values.Parser
    flags: tuple[str, ...]
    """Each long flag is also a name for the setting: `--temp` gives `temp` and `FORERUN_TEMP`."""
    metavar: str
    """Empty for a switch."""
    help: str
    variables: tuple[str, ...]
    """Other engines' variables, which count when no `FORERUN_*` one is set."""


def _row(
    default: Any, group: Group, parse: values.Parser, usage: str, help: str, variables: tuple[str, ...] = ()
) -> Any:
    """`usage` is the flags and then the name of their value, such as `-c --ctx N`."""
    flags = tuple(word for word in usage.split() if word.startswith("-"))
    metavar = "".join(word for word in usage.split() if word not in flags)
    return field(default=default, metadata={"row": Row(group, parse, flags, metavar, help, variables)})


def _rule(ds4_name: str, flag: str, help: str) -> Any:
    """A count of the `threshold` scheduler's, whose default depends on the backend."""
    variables = (f"DS4_DSPARK_SCHEDULER_{ds4_name}",)
    return _row(None, "Speculation", values.whole(0), f"{flag} N", help, variables)


def _drafters(value: Any) -> Any:
    try:
        return values.some_of(*DRAFTERS, alone=("auto", "none"))(value)
    except ValueError as problem:
        is_path = any(mark in str(value) for mark in "./")  # as lucebox's --draft takes
        raise ValueError(str(problem) + " (a file goes to --draft-model)" * is_path) from None


DRAFTERS = ("dspark", "mtp", "model", "lookup")
BACKENDS = ("auto", "cpu", "cuda", "rocm", "metal", "reference")
_FRACTION = values.number(0, 1)
_PENALTY = values.number(-100, 100)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Make one with `Settings.resolve`, which checks every value."""

    # fmt: off
    model: str = _row(
        DEFAULT_MODEL, "Model", values.source, "-m --model MODEL",
        "A GGUF file, a safetensors folder, or owner/repo[:QUANT] on the Hugging Face hub.")
    quant: str | None = _row(
        None, "Model", values.one_of("q8_0", "q4_0", "none"), "--quant TYPE",
        "What safetensors weights are rounded to: q8_0 (the default), q4_0 or none.")
    context: int | None = _row(
        None, "Model", values.whole(2), "-c --ctx N",
        "Tokens of prompt and reply together. By default the model's own, up to 32768 and to what fits.")
    threads: int | None = _row(
        None, "Model", values.whole(1), "-t --threads N",
        "CPU threads. By default, and at most, all usable cores.")
    backend: str = _row(
        "auto", "Model", values.one_of(*BACKENDS), "--backend NAME",
        "auto (cuda or metal if one can run, else cpu), cpu, cuda, rocm, metal, or reference (NumPy, slow).")
    rollback: str | None = _row(
        None, "Model", values.one_of("journal", "checkpoint", "replay"), "--rollback MODE",
        "How a recurrent model undoes rejected drafts: journal (the default), checkpoint or replay.")
    checkpoint_f32: bool = _row(
        False, "Model", values.switch, "--checkpoint-f32",
        "Roll back to checkpoints, in F32. F16 ones can change the text.",
        ("DFLASH_SINGLE_CHAIN_CHECKPOINT_F32",))
    rollback_threshold: int | None = _row(
        None, "Model", values.whole(1, 5), "--rollback-threshold N",
        "Restore a checkpoint from this many accepted rows, the anchor included (5); replay fewer.",
        ("DFLASH_FAST_ROLLBACK_THRESHOLD",))
    cache_rounding: bool = _row(
        False, "Model", values.switch, "--cache-rounding",
        "Round DeepSeek-V4's cached rows through FP8 and FP4, as ds4 does. It saves no memory.")
    snapshot_mb: int | None = _row(
        None, "Model", values.whole(0), "--snapshot-mb N",
        "MiB of a recurrent model's states that the prefix cache may keep: 1024, or 512 for one sequence.")

    max_tokens: int | None = _row(
        None, "Text", values.whole(1), "-n --tokens N",
        "The most tokens to generate. By default, until the turn ends or the context is full.")
    temperature: float = _row(
        0.7, "Text", values.number(0, 1000), "--temp X",
        "Temperature; 0 always takes the likeliest token.")
    top_p: float = _row(
        1.0, "Text", _FRACTION, "--top-p X",
        "Keep the fewest tokens that have this share of the probability.")
    top_k: int = _row(
        0, "Text", values.whole(0), "--top-k N",
        "Keep this many of the likeliest tokens; 0 keeps all.")
    min_p: float = _row(
        0.05, "Text", _FRACTION, "--min-p X",
        "Keep tokens at least this likely, relative to the likeliest.")
    frequency_penalty: float = _row(
        0.0, "Text", _PENALTY, "--frequency-penalty X",
        "Taken from a token's logit for each time it is in the reply.")
    presence_penalty: float = _row(
        0.0, "Text", _PENALTY, "--presence-penalty X",
        "Taken from a token's logit once it is in the reply.")
    repeat_penalty: float = _row(
        1.0, "Text", values.number(0.01, 100), "--repeat-penalty X",
        "Above 1, makes the tokens of the prompt and reply less likely.")
    seed: int | None = _row(
        None, "Text", values.whole(0, 2**64 - 1), "--seed N",
        "The same seed gives the same reply. By default one is drawn, and reported.")
    stop: tuple[str, ...] = _row(
        (), "Text", values.texts, "--stop TEXT",
        "End the reply before this text. May be given several times.")
    system: str | None = _row(
        None, "Text", values.text, "-sys --system TEXT",
        "The system message, for a conversation that has none.")
    raw_prompt: bool = _row(
        False, "Text", values.switch, "--raw-prompt",
        "Continue the prompt as it is, without the chat template.")
    think: bool | None = _row(
        None, "Text", values.switch, "--think/--nothink",
        "Whether a reasoning model thinks first. By default its template decides.")
    think_max: bool = _row(
        False, "Text", values.switch, "--think-max",
        "Think, and ask the template for the reasoning effort max, which DeepSeek-V4's knows.")
    ignore_eos: bool = _row(
        False, "Text", values.switch, "--ignore-eos",
        "Go on past the tokens that end a turn.")
    logprobs: int | None = _row(
        None, "Text", values.whole(0, 20), "--logprobs N",
        "Report each token's log-probability, with the N likeliest tokens at its place.")

    draft: tuple[str, ...] = _row(
        ("auto",), "Speculation", _drafters, "--draft LIST",
        f"Drafters: auto (all at hand), none, or a comma list of {', '.join(DRAFTERS)}.")
    draft_model: str | None = _row(
        None, "Speculation", values.source, "--draft-model --mtp --mtp-model MODEL",
        "A DSpark or DFlash drafter, an MTP head, or a small model with the same vocabulary.")
    dspark: bool = _row(
        False, "Speculation", values.switch, "--dspark",
        "Draft as ds4 does: with the DSpark drafter, and the threshold scheduler.")
    scheduler: str | None = _row(
        None, "Speculation", values.one_of("cost", "threshold"), "--scheduler NAME",
        "cost or threshold. By default cost, except on metal, or if --dspark or a setting below is given.")
    dspark_confidence: float | None = _row(
        None, "Speculation", _FRACTION, "--dspark-confidence X",
        "Cut a draft before its first confidence below this; 0 keeps whole blocks.")
    pauses: bool | None = _row(
        None, "Speculation", values.switch, "--pauses/--no-pauses",
        "Whether the rules below apply, or only the cut.", ("DS4_DSPARK_SCHEDULER",))
    no_draft_skip: int | None = _rule(
        "NO_DRAFT_SKIP", "--no-draft-skip",
        "Cycles to pause after an empty draft; 0 also turns off the next two.")
    short_accept_no_draft_skip: int | None = _rule(
        "SHORT_ACCEPT_NO_DRAFT_SKIP", "--short-accept-no-draft-skip",
        "That pause, while no cycle has accepted more than two drafts.")
    cold_low_confidence_skip: int | None = _rule(
        "COLD_LOW_CONFIDENCE_SKIP", "--cold-low-confidence-skip",
        "That pause, while none has been accepted and confidence is low.")
    cold_low_confidence_milli: int | None = _rule(
        "COLD_LOW_CONFIDENCE_MILLI", "--cold-low-confidence-milli",
        "The highest confidence logit that is low, in thousandths.")
    tail_min_tokens: int | None = _rule(
        "TAIL_MIN_TOKENS", "--tail-min-tokens",
        "No drafts when fewer tokens remain.")
    review_window: int | None = _rule(
        "WINDOW", "--review-window",
        "Attempted cycles from one review to the next.")
    min_avg_milli: int | None = _rule(
        "MIN_AVG_MILLI", "--min-avg-milli",
        "A review fails below this many accepted drafts a cycle, in thousandths.")
    review_skip: int | None = _rule(
        "SKIP", "--review-skip",
        "Cycles to pause after a failed review.")
    slow_skip: int | None = _rule(
        "SLOW_SKIP", "--slow-skip",
        "The longer pause, after many empty drafts or a failed timing rule.")
    max_ms_per_accept_milli: int | None = _rule(
        "MAX_MS_PER_ACCEPT_MILLI", "--max-ms-per-accept-milli",
        "Timing rule: the most extra microseconds for each accepted draft; 0 is off.")
    max_extra_saved_ratio_milli: int | None = _rule(
        "MAX_EXTRA_SAVED_RATIO_MILLI", "--max-extra-saved-ratio-milli",
        "Timing rule: the most extra time, in thousandths of the time saved; 0 is off.")
    break_even_window: int | None = _rule(
        "BREAK_EVEN_WINDOW", "--break-even-window",
        "Apply that rule after this many cycles, without waiting for a review; 0 is off.")

    sequences: int = _row(
        8, "Batching", values.whole(1, 256), "--sequences N",
        "The most requests that share a step. They share the context too.")

    kv_disk_dir: str | None = _row(
        None, "Cache", values.folder, "--kv-disk-dir FOLDER",
        "Keep the prefix cache here too, so that it outlasts the process.")
    kv_disk_space_mb: int = _row(
        4096, "Cache", values.whole(1), "--kv-disk-space-mb N",
        "The most MiB in that folder.")

    host: str = _row(
        "127.0.0.1", "Server", values.token, "--host ADDRESS",
        "The address to listen on; 0.0.0.0 is all of them.")
    port: int = _row(
        8000, "Server", values.whole(0, 65535), "--port N",
        "The port; 0 takes a free one.")
    api_key: str | None = _row(
        None, "Server", values.token, "--api-key KEY",
        "Refuse requests without this key. FORERUN_API_KEY keeps it out of the process list.")
    allow_host: tuple[str, ...] = _row(
        (), "Server", values.hosts, "--allow-host NAME",
        "A further name by which clients reach the server. May be given several times.")
    allow_origin: tuple[str, ...] = _row(
        (), "Server", values.origins, "--allow-origin URL",
        "Let web pages of this origin call the server (CORS). May be given several times.")
    max_queue: int = _row(
        64, "Server", values.whole(0), "--max-queue N",
        "The most requests that wait, beyond --sequences; further ones get 429.")
    replicas: int | None = _row(
        None, "Server", values.whole(1, 1024), "--replicas N",
        "Run this many engines on Ray Serve, each with a GPU or a share of the cores.")
    ray_address: str | None = _row(
        None, "Server", values.token, "--ray-address ADDRESS",
        "The Ray cluster for the replicas, as HOST:PORT or auto. By default one is started here.")

    stats: bool = _row(
        False, "Report", values.switch, "--stats",
        "Print speeds and speculation statistics after each reply.", ("DS4_DSPARK_STATS",))
    verbose: bool = _row(
        False, "Report", values.switch, "--verbose",
        "Show each cycle's drafts, confidences and verdicts, and colour text by its source.")
    profile: bool = _row(
        False, "Report", values.switch, "--profile",
        "Print each step's times, and the time and bandwidth of each op.", ("DS4_METAL_GRAPH_TOKEN_PROFILE",))
    rollback_diag: bool = _row(
        False, "Report", values.switch, "--rollback-diag",
        "Print how a recurrent model's drafts were rolled back.", ("DFLASH_SINGLE_CHAIN_ROLLBACK_DIAG",))
    # fmt: on

    @classmethod
    def resolve(cls, given: Mapping[str, Any] | None = None) -> "Settings":
        """Lay `given` over the environment and the files. Its keys are names or flags; None is not given."""
        layers = [*map(_from_file, reversed(settings_files())), _from_environment(), _from_given(given or {})]
        return cls(**{name: value for layer in layers for name, value in layer.items()})

    def for_request(self, options: Mapping[str, Any]) -> "Settings":
        """These settings, with changes to those that do not decide what is loaded."""
        for name in filter(is_fixed_at_load, _from_given(options)):
            raise SettingsError(f"{name} cannot change from one request to the next; give it to load()")
        return self.changed(options)

    def changed(self, options: Mapping[str, Any]) -> "Settings":
        changes = _from_given(options)
        if changes.get("dspark") or not changes.keys().isdisjoint(Rules._fields):
            changes.setdefault("scheduler", "threshold")
        return replace(self, **changes)

    @property
    def template_variables(self) -> dict[str, Any]:
        if self.think_max and self.think is not False:
            return {"enable_thinking": True, "reasoning_effort": "max"}
        return {} if self.think is None else {"enable_thinking": self.think}

    @property
    def given_rules(self) -> dict[str, Any]:
        """The `threshold` scheduler's settings that are not left to the backend."""
        return {name: value for name in Rules._fields if (value := getattr(self, name)) is not None}

    @property
    def rollback_policy(self) -> Rollback:
        """Without snapshots, whose number depends on the model."""
        mode: Any = self.rollback or ("checkpoint" if self.checkpoint_f32 else "journal")
        return Rollback(mode, self.checkpoint_f32, self.rollback_threshold or DEFAULT_ROLLBACK.threshold)

    def policy(self, backend: str, drafters: tuple[str, ...]) -> Policy:
        # On Metal a step's size can change a token, so by default no clock decides it.
        implied = self.dspark or self.given_rules or backend == "metal"
        threshold = self.scheduler == "threshold" if self.scheduler else implied
        return Policy(
            drafters=drafters[:1] if threshold else drafters,
            scheduler="threshold" if threshold else "cost",
            rules=DEFAULT_RULES[backend]._replace(**self.given_rules),
            trace=self.verbose,
        )


ROWS: dict[str, Row] = {each.name: each.metadata["row"] for each in fields(Settings)}


def _plain(spelling: str) -> str:
    return spelling.split("/")[0].removeprefix("--").replace("-", "_").lower()


_NAMES = {
    _plain(spelling): name
    for name, row in ROWS.items()
    for spelling in (name, *(flag for flag in row.flags if flag.startswith("--")))
}


def setting_named(key: str) -> str | None:
    """The field that a name or a flag stands for."""
    return _NAMES.get(_plain(key))


def is_fixed_at_load(name: str) -> bool:
    return ROWS[name].group in ("Model", "Batching", "Cache", "Server") or name == "draft_model"


def user_file() -> Path:
    """It may not exist."""
    return platformdirs.user_config_path("forerun") / FILE_NAME


def settings_files() -> list[Path]:
    """The files that exist, the one that counts most first."""
    places = [Path(FILE_NAME), user_file()]
    return [path.absolute() for path in places if os.path.isfile(path)]  # noqa: PTH113 (never raises)


def _nearest(key: str, cutoff: float) -> str | None:
    return next(iter(difflib.get_close_matches(_plain(key), _NAMES, 1, cutoff)), None)


def _parse(entries: Iterable[tuple[str, Any, str]]) -> dict[str, Any]:
    """Check each `(key, value, where it came from)` of one layer."""
    parsed: dict[str, Any] = {}
    origins: dict[str, str] = {}
    for key, value, origin in entries:
        name = setting_named(key)
        if name is None:
            nearest = _nearest(key, 0.7)
            raise SettingsError(f"{origin} is not a setting" + (f"; did you mean {nearest}?" * bool(nearest)))
        if value is None:
            continue
        try:
            checked = ROWS[name].parse(value)
        except ValueError as problem:
            raise SettingsError(f"{origin} {problem}, not {value!r:.100}") from None
        if parsed.setdefault(name, checked) != checked:
            raise SettingsError(f"{origins[name]} and {origin} give the same setting different values")
        origins[name] = origin
    return parsed


def _from_given(given: Mapping[str, Any]) -> dict[str, Any]:
    return _parse((key, value, key) for key, value in given.items())


def _own_variables() -> Iterator[tuple[str, str, str]]:
    for variable, value in os.environ.items():
        key = variable.removeprefix("FORERUN_")
        # Some FORERUN_ variables, such as FORERUN_CACHE_DIR, are not settings. Only a near miss is a mistake.
        if key != variable and value and (_plain(key) in _NAMES or _nearest(key, 0.88)):
            yield key, value, f"the variable {variable}"


def _from_environment() -> dict[str, Any]:
    foreign = (
        (name, os.environ.get(variable) or None, f"the variable {variable}")
        for name, row in ROWS.items()
        for variable in row.variables
    )
    return _parse(foreign) | _parse(_own_variables())


def _from_file(path: Path) -> dict[str, Any]:
    text = read_text(path, MAX_FILE_BYTES, SettingsError)
    try:
        table = tomllib.loads(text)
    except (ValueError, RecursionError) as problem:
        raise SettingsError(f"{path} is not valid TOML: {problem}") from None
    version = table.pop("version", FILE_VERSION)
    if str(version) != str(FILE_VERSION):
        raise SettingsError(f"{path} has version {version!r}, but this Forerun reads version {FILE_VERSION}")
    for key, value in table.items():
        if isinstance(value, dict):
            raise SettingsError(f"{path} has the table [{key}], but settings go at the top level")
    parsed = _parse((key, value, f"{key} in {path}") for key, value in table.items())
    for name, value in parsed.items():
        if ROWS[name].parse is values.source and os.path.exists(path.parent / value):  # noqa: PTH110
            parsed[name] = str(path.parent / value)  # paths start from the file's folder
        elif ROWS[name].parse is values.folder:
            parsed[name] = str(path.parent / value)
    return parsed
