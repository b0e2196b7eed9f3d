"""The one settings object. A value comes from a flag or argument, else a `FORERUN_*` variable, else
`forerun.toml`, else its default.

To add a setting, add a field to `Settings`: its flags, variable, file key and Python argument all follow.
`tools/settings_page.py` then brings docs/settings.md up to date.
"""

import difflib
import os
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import InitVar, dataclass, fields, replace
from pathlib import Path
from typing import Any, get_args

import platformdirs

from forerun.config import parsers
from forerun.config.compat import ForeignSettings, asks_for_threshold
from forerun.config.placement import PlacementSettings
from forerun.config.rows import Group, Row, setting
from forerun.config.server import ServerSettings
from forerun.contracts.errors import SettingsError
from forerun.contracts.kv_types import BITS, KeyValueTypes
from forerun.contracts.policy import DEFAULT_RULES, Policy, Rollback
from forerun.util.reading import read_text

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
FILE_NAME = "forerun.toml"
FILE_VERSION = 1
MAX_FILE_BYTES = 1 << 20


def _drafters(value: Any) -> Any:
    try:
        return parsers.some_of(*DRAFTERS, alone=("auto", "none"))(value)
    except ValueError as problem:
        is_path = any(mark in str(value) for mark in "./")  # as lucebox's --draft takes
        raise ValueError(str(problem) + " (a file goes to --draft-model)" * is_path) from None


DRAFTERS = ("dspark", "eagle3", "mtp", "model", "lookup")
BACKENDS = ("auto", "cpu", "cuda", "rocm", "metal", "reference")
_FRACTION = parsers.number(0, 1)
_PENALTY = parsers.number(-100, 100)


@dataclass(frozen=True, kw_only=True)
class Settings(ServerSettings, PlacementSettings, ForeignSettings):
    """Make one with `Settings.resolve`, which checks every value."""

    # fmt: off
    model: str = setting(
        DEFAULT_MODEL, "Model", parsers.source, "-m --model MODEL",
        "A name from forerun list, owner/repo[:QUANT] on the Hugging Face hub, a GGUF file or a folder.")
    chat_template: str | None = setting(
        None, "Model", parsers.source, "--chat-template FILE",
        "A Jinja template to use in place of the model's own.")
    quant: str | None = setting(
        None, "Model", parsers.one_of("q8_0", "q4_0", "none"), "--quant TYPE",
        "What safetensors weights are rounded to: q8_0 (the default), q4_0 or none.")
    context: int | None = setting(
        None, "Model", parsers.whole(2), "-c --ctx --context N",
        "Tokens of prompt and reply together. By default the model's own, up to 32768 and to what fits.")
    kv_type: str = setting(
        "f16", "Model", parsers.one_of(*BITS), "--kv-type TYPE",
        "What keys and values are kept in: f16, q8_0 (53% of the memory) or q4_0 (28%).")
    threads: int | None = setting(
        None, "Model", parsers.whole(1), "-t --threads N",
        "CPU threads. By default, one for each performance core.")
    backend: str = setting(
        "auto", "Model", parsers.one_of(*BACKENDS), "--backend NAME",
        "auto (cuda or metal if one can run, else cpu), cpu, cuda, rocm, metal, or reference (NumPy, slow).")
    rollback: str | None = setting(
        None, "Model", parsers.one_of("journal", "checkpoint", "replay"), "--rollback MODE",
        "How a recurrent model undoes rejected drafts: journal (the default), checkpoint or replay.")
    snapshot_mb: int | None = setting(
        None, "Model", parsers.whole(0), "--snapshot-mb N",
        "MiB of a recurrent model's states that the prefix cache may keep: 1024, or 512 for one sequence.")

    max_tokens: int | None = setting(
        None, "Text", parsers.whole(1), "-n --tokens --max-tokens N",
        "The most tokens to generate. By default, until the turn ends or the context is full.")
    temperature: float = setting(
        0.7, "Text", parsers.number(0, 1000), "--temp --temperature X",
        "Temperature; 0 always takes the likeliest token.")
    top_p: float = setting(
        1.0, "Text", _FRACTION, "--top-p X",
        "Keep the fewest tokens that have this share of the probability.")
    top_k: int = setting(
        0, "Text", parsers.whole(0), "--top-k N",
        "Keep this many of the likeliest tokens; 0 keeps all.")
    min_p: float = setting(
        0.05, "Text", _FRACTION, "--min-p X",
        "Keep tokens at least this likely, relative to the likeliest.")
    frequency_penalty: float = setting(
        0.0, "Text", _PENALTY, "--frequency-penalty X",
        "Taken from a token's logit for each time it is in the reply.")
    presence_penalty: float = setting(
        0.0, "Text", _PENALTY, "--presence-penalty X",
        "Taken from a token's logit once it is in the reply.")
    repeat_penalty: float = setting(
        1.0, "Text", parsers.number(0.01, 100), "--repeat-penalty X",
        "Above 1, makes the tokens of the prompt and reply less likely.")
    seed: int | None = setting(
        None, "Text", parsers.whole(0, 2**64 - 1), "--seed N",
        "The same seed gives the same reply. By default one is drawn, and reported.")
    stop: tuple[str, ...] = setting(
        (), "Text", parsers.texts, "--stop TEXT",
        "End the reply before this text. May be given several times.")
    system: str | None = setting(
        None, "Text", parsers.text, "-sys --system TEXT",
        "The system message, for a conversation that has none.")
    raw_prompt: bool = setting(
        False, "Text", parsers.switch, "--raw-prompt",
        "Continue the prompt as it is, without the chat template.")
    think: bool | None = setting(
        None, "Text", parsers.switch, "--think/--nothink",
        "Whether a reasoning model thinks first. By default its template decides.")
    ignore_eos: bool = setting(
        False, "Text", parsers.switch, "--ignore-eos",
        "Go on past the tokens that end a turn.")
    logprobs: int | None = setting(
        None, "Text", parsers.whole(0, 20), "--logprobs N",
        "Report each token's log-probability, with the N likeliest tokens at its place.")

    draft: tuple[str, ...] = setting(
        ("auto",), "Speculation", _drafters, "--draft LIST",
        f"Drafters: auto (all at hand), none, or a comma list of {', '.join(DRAFTERS)}.")
    draft_model: str | None = setting(
        None, "Speculation", parsers.source, "--draft-model --mtp --mtp-model MODEL",
        "A DSpark, DFlash, DFlash2 or EAGLE-3 drafter, an MTP head, or a small model of the same vocabulary.")
    download_drafter: bool = setting(
        True, "Speculation", parsers.switch, "--download-drafter/--no-download-drafter",
        "Whether downloading a model also downloads its drafter.")
    scheduler: str | None = setting(
        None, "Speculation", parsers.one_of("cost", "threshold"), "--scheduler NAME",
        "cost or threshold. By default cost, except on metal, or with --dspark or one of ds4's rules.")
    tree_nodes: int = setting(
        31, "Speculation", parsers.whole(0, 31), "--tree-nodes N",
        "The most guesses that the cost scheduler verifies in one tree; 0 keeps drafts to chains.")
    device_loop: bool = setting(
        True, "Speculation", parsers.switch, "--device-loop/--no-device-loop",
        "Whether a GPU drafts, verifies and accepts by itself, without waiting for Python between steps.")

    sequences: int = setting(
        8, "Batching", parsers.whole(1, 256), "--sequences N",
        "The most requests that share a step. They share the K/V pool too.")
    kv_tokens: int | None = setting(
        None, "Batching", parsers.whole(2), "--kv-tokens N",
        "Tokens of K/V that all requests and the prefix cache share. By default, and at least, one context.")

    kv_disk_dir: str | None = setting(
        None, "Cache", parsers.folder, "--kv-disk-dir FOLDER",
        "Keep the prefix cache here too, so that it outlasts the process.")
    kv_disk_space_mb: int = setting(
        4096, "Cache", parsers.whole(1), "--kv-disk-space-mb N",
        "The most MiB in that folder.")
    scheduler_cache: bool = setting(
        True, "Cache", parsers.switch, "--scheduler-cache/--no-scheduler-cache",
        "Keep what the cost scheduler has learnt about this model and machine for the next start.")
    lookup_history: int = setting(
        65536, "Cache", parsers.whole(0, 1 << 24), "--lookup-history N",
        "Tokens of earlier replies that prompt lookup also draws on; 0 turns that off.")
    record: str | None = setting(
        None, "Cache", parsers.folder, "--record FOLDER",
        "Keep every conversation in this folder, for forerun train --conversations.")
    record_space_mb: int = setting(
        1024, "Cache", parsers.whole(1), "--record-space-mb N",
        "The most MiB of conversations in that folder. When it is full, no more are kept.")

    plain: bool = setting(
        False, "Terminal", parsers.switch, "--plain",
        "Show replies on a terminal as they are, without rendering Markdown or wrapping lines.")
    hide_thinking: bool = setting(
        False, "Terminal", parsers.switch, "--hide-thinking",
        "Leave a reasoning model's thoughts out of what is shown.")

    stats: bool = setting(
        False, "Report", parsers.switch, "--stats",
        "Print speeds and speculation statistics after each reply.", ("DS4_DSPARK_STATS",))
    verbose: bool = setting(
        False, "Report", parsers.switch, "--verbose",
        "Colour text by the drafter that guessed it, and show each cycle's drafts and the speed.")
    profile: bool = setting(
        False, "Report", parsers.switch, "--profile",
        "Print each step's times, and the time and bandwidth of each op.", ("DS4_METAL_GRAPH_TOKEN_PROFILE",))
    # fmt: on

    given: InitVar[tuple[str, ...]] = ()
    """The names of the settings that a flag, argument, variable, file or request has set.

    It is no field, so that every field is a setting; `replace` still carries it over.
    """

    def __post_init__(self, given: tuple[str, ...]) -> None:
        vars(self)["given"] = given

    @classmethod
    def resolve(cls, given: Mapping[str, Any] | None = None) -> "Settings":
        """Lay `given` over the environment and the files. Its keys are names or flags; None is not given."""
        layers = [*map(_from_file, reversed(settings_files())), _from_environment(), _from_given(given or {})]
        values = {name: value for layer in layers for name, value in layer.items()}
        return cls(**values, given=tuple(sorted(values)))

    def is_given(self, name: str) -> bool:
        """Whether the user chose this setting, even if the choice was its default."""
        return name in vars(self)["given"] or getattr(self, name) != getattr(Settings, name)

    def with_model_defaults(self, defaults: Mapping[str, Any]) -> "Settings":
        """These settings, with a model's own defaults in place of those that the user has not given."""
        wanted = {name: value for name, value in _from_given(defaults).items() if not self.is_given(name)}
        return replace(self, **wanted)

    def for_request(self, options: Mapping[str, Any]) -> "Settings":
        """These settings, with changes to those that do not decide what is loaded."""
        for name in filter(is_fixed_at_load, _from_given(options)):
            raise SettingsError(f"{name} cannot change from one request to the next; give it to load()")
        return self.changed(options)

    def changed(self, options: Mapping[str, Any]) -> "Settings":
        changes = _from_given(options)
        if asks_for_threshold(changes):
            changes.setdefault("scheduler", "threshold")
        return replace(self, **changes, given=tuple(sorted({*vars(self)["given"], *changes})))

    @property
    def template_variables(self) -> dict[str, Any]:
        variables = {} if self.think is None else {"enable_thinking": self.think}
        return variables if self.think is False else variables | self.foreign_template_variables

    @property
    def kv_types(self) -> KeyValueTypes:
        return self.foreign_kv_types(self.kv_type)

    def with_kv_type(self, kind: str) -> "Settings":
        """For the keys and the values alike."""
        return replace(self, kv_type=kind, cache_type_k=None, cache_type_v=None)

    @property
    def rollback_policy(self) -> Rollback:
        """Without snapshots, whose number depends on the model."""
        return self.foreign_rollback(self.rollback)

    def policy(self, backend: str, drafters: tuple[str, ...]) -> Policy:
        # On Metal a step's size can change a token, so by default no clock decides it.
        implied = self.implies_threshold or backend == "metal"
        threshold = self.scheduler == "threshold" if self.scheduler else implied
        return Policy(
            drafters=drafters[:1] if threshold else drafters,
            scheduler="threshold" if threshold else "cost",
            rules=DEFAULT_RULES[backend]._replace(**self.given_rules),
            tree_nodes=self.tree_nodes,
            device_loop=self.device_loop and not self.profile,  # a profile times each step on its own
            trace=self.verbose,
        )


def _listed() -> dict[str, Row]:
    """By group, with other engines' settings after Forerun's own."""
    rows = {each.name: each.metadata["row"] for each in fields(Settings)}
    groups, foreign = get_args(Group), {each.name for each in fields(ForeignSettings)}
    placing = {each.name for each in fields(PlacementSettings)}
    order = sorted(rows, key=lambda name: (groups.index(rows[name].group), name in foreign, name in placing))
    return {name: rows[name] for name in order}


ROWS = _listed()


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
    fixed_groups = ("Model", "Batching", "Cache", "Server")
    return ROWS[name].group in fixed_groups or name in ("draft_model", "download_drafter")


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
        if ROWS[name].parse is parsers.source and os.path.exists(path.parent / value):  # noqa: PTH110
            parsed[name] = str(path.parent / value)  # paths start from the file's folder
        elif ROWS[name].parse is parsers.folder:
            parsed[name] = str(path.parent / value)
    return parsed
