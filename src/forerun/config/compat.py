"""Other engines' settings and spellings, and what each comes to in Forerun's own terms.

The rest of the engine reads the translations here, and never these settings themselves.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from forerun.config import parsers
from forerun.config.rows import setting
from forerun.contracts.kv_types import BITS, KeyValueTypes
from forerun.contracts.policy import DEFAULT_ROLLBACK, Rollback, Rules

_SPELLINGS = {
    "--model": "-hf -hfr --hf-repo",
    "--ctx": "--ctx-size --num-ctx",
    "--tokens": "--predict --n-predict --num-predict",
    "--cache-type-k": "-ctk",
    "--cache-type-v": "-ctv",
    "--threads": "--num-thread",
    "--seed": "-s",
    "--stop": "-r --reverse-prompt",
    "--system": "--system-prompt",
    "--prompt-file": "-f --file",
    "--raw-prompt": "-no-cnv --no-conversation",
    "--chat-template": "--chat-template-file",
    "--json-schema": "-j -jf --json-schema-file --format",
    "--nothink": "--no-think",
    "--draft-model": "-md --model-draft --spec-draft-model -hfd --hf-repo-draft",
    "--tree-nodes": "--ddtree-budget --budget",
    "--sequences": "-np --parallel",
    "--gpu-layers": "-ngl --n-gpu-layers",
    "--cpu-moe": "-cmoe",
    "--n-cpu-moe": "-ncmoe",
    "--n-cpu-ffn": "-ncffn",
    "--devices": "-dev",
    "--verbose": "-v",
    "--stats": "--perf --show-timings",
    "--plain": "--nowordwrap",
    "--hide-thinking": "--hidethinking",
}

SPELLINGS = {theirs: own for own, spellings in _SPELLINGS.items() for theirs in spellings.split()}
"""llama.cpp's, Ollama's and lucebox's flags, with the flag here that means the same."""

PHRASES = {
    ("--format", "json"): ("--json-schema", '{"type": "object"}'),
    ("--think", "true"): ("--think",),
    ("--think", "false"): ("--nothink",),
    ("--reasoning-budget", "0"): ("--nothink",),
    ("--reasoning-budget", "-1"): (),
    **{(flag, "on"): ("--think",) for flag in ("-rea", "--reasoning")},
    **{(flag, "off"): ("--nothink",) for flag in ("-rea", "--reasoning")},
    **{(flag, "auto"): () for flag in ("-rea", "--reasoning")},
    **{(flag, "0"): ("--cpu",) for flag in ("-ngl", "--n-gpu-layers")},
    ("-dev", "none"): ("--cpu",),
}
"""Flags whose meaning here depends on their value."""

AUTOMATIC = {
    "--tokens": ("-1", "-2"),
    "--ctx": ("0",),
    "--seed": ("-1",),
    "--threads": ("-1",),
    "--sequences": ("-1",),
    "--gpu-layers": ("-1", "auto"),
}
"""The values by which llama.cpp and Ollama ask for what Forerun does by default."""

_NEEDLESS = {
    "--jinja -cnv --conversation -st --single-turn -i --interactive -if --interactive-first -mli "
    "--multiline-input --no-display-prompt --simple-io --no-warmup --no-mmap --mlock -cb --cont-batching "
    "--metrics --no-perf --ddtree": None,
    "-fa --flash-attn -co --color": "on|off|auto",
    "-b --batch-size -ub --ubatch-size -tb --threads-batch --cache-reuse": r"-?\d+",
    "-ngld": r"-?\d+|all|auto",
    "--keepalive": r"-?\d[\w.]*",
}

NEEDLESS = {flag: values for flags, values in _NEEDLESS.items() for flag in flags.split()}
"""Other engines' flags for what Forerun does anyway or decides itself, with a pattern for any value."""

_DS4_DRAFTERS = ("dspark", "mtp")


def _rule(ds4_name: str, flag: str, help: str) -> Any:
    """A count of the `threshold` scheduler's, whose default depends on the backend."""
    variables = (f"DS4_DSPARK_SCHEDULER_{ds4_name}",)
    return setting(None, "Speculation", parsers.whole(0), f"{flag} N", help, variables)


def asks_for_threshold(changes: Mapping[str, Any]) -> bool:
    """Whether these changes to the settings only make sense under ds4's scheduler."""
    return bool(changes.get("dspark")) or not changes.keys().isdisjoint(Rules._fields)


@dataclass(frozen=True, kw_only=True)
class ForeignSettings:
    # fmt: off
    cache_type_k: str | None = setting(
        None, "Model", parsers.one_of(*BITS), "--cache-type-k TYPE",
        "The type of the keys alone, in place of --kv-type.")
    cache_type_v: str | None = setting(
        None, "Model", parsers.one_of(*BITS), "--cache-type-v TYPE",
        "The type of the values alone.")
    checkpoint_f32: bool = setting(
        False, "Model", parsers.switch, "--checkpoint-f32",
        "Roll back to checkpoints, in F32. F16 ones can change the text.",
        ("DFLASH_SINGLE_CHAIN_CHECKPOINT_F32",))
    rollback_threshold: int | None = setting(
        None, "Model", parsers.whole(1, 5), "--rollback-threshold N",
        "Restore a checkpoint from this many accepted rows, the anchor included (5); replay fewer.",
        ("DFLASH_FAST_ROLLBACK_THRESHOLD",))
    cache_rounding: bool = setting(
        False, "Model", parsers.switch, "--cache-rounding",
        "Round DeepSeek-V4's cached rows through FP8 and FP4, as ds4 does. It saves no memory.")
    think_max: bool = setting(
        False, "Text", parsers.switch, "--think-max",
        "Think, and ask the template for the reasoning effort max, which DeepSeek-V4's knows.")
    dspark: bool = setting(
        False, "Speculation", parsers.switch, "--dspark",
        "Draft as ds4 does: with the DSpark drafter, and the threshold scheduler.")
    dspark_confidence: float | None = setting(
        None, "Speculation", parsers.number(0, 1), "--dspark-confidence X",
        "Cut a draft before its first confidence below this; 0 keeps whole blocks.")
    pauses: bool | None = setting(
        None, "Speculation", parsers.switch, "--pauses/--no-pauses",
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
    rollback_diag: bool = setting(
        False, "Report", parsers.switch, "--rollback-diag",
        "Print how a recurrent model's drafts were rolled back.", ("DFLASH_SINGLE_CHAIN_ROLLBACK_DIAG",))
    # fmt: on

    @property
    def given_rules(self) -> dict[str, Any]:
        """The `threshold` scheduler's settings that are not left to the backend."""
        return {name: value for name in Rules._fields if (value := getattr(self, name)) is not None}

    @property
    def implies_threshold(self) -> bool:
        return self.dspark or bool(self.given_rules)

    @property
    def demanded_drafters(self) -> tuple[str, ...]:
        """Kinds that go before all others, and of which the model must have one."""
        return _DS4_DRAFTERS if self.dspark else ()

    @property
    def foreign_template_variables(self) -> dict[str, Any]:
        return {"enable_thinking": True, "reasoning_effort": "max"} if self.think_max else {}

    @property
    def model_options(self) -> dict[str, Any]:
        """Fields to set in the model's config, which only some families have."""
        return {"cache_rounding": True} if self.cache_rounding else {}

    def foreign_kv_types(self, kind: str) -> KeyValueTypes:
        return KeyValueTypes._make((self.cache_type_k or kind, self.cache_type_v or kind))

    def foreign_rollback(self, mode: Any) -> Rollback:
        mode = mode or ("checkpoint" if self.checkpoint_f32 else "journal")
        return Rollback(mode, self.checkpoint_f32, self.rollback_threshold or DEFAULT_ROLLBACK.threshold)

    def rollback_notices(self, mode: str | None, recurrent: bool) -> Iterator[str]:
        """Of rollback settings that have no effect, or that give up identity. `mode` is as it was given."""
        rollback, tuned = self.foreign_rollback(mode), self.checkpoint_f32 or self.rollback_threshold
        if not recurrent:
            if mode or tuned:
                yield "the rollback settings have no effect: this model has no recurrent state"
        elif not rollback.exact:
            yield "with F16 checkpoints, speculation can change the text; --checkpoint-f32 ones cannot"
        elif rollback.mode != "checkpoint" and tuned:
            yield f"rollback is by {rollback.mode}: the threshold and F32 apply only to --rollback checkpoint"

    def drafting_notices(
        self, draft: Sequence[str], scheduler: str | None, chosen: Sequence[str], confident: bool
    ) -> Iterator[str]:
        """Of drafting settings that have no effect. `confident`: the first of `chosen` rates its drafts."""
        if self.dspark and chosen[:1] == ("mtp",):
            yield "--dspark: there is no DSpark drafter, so the model's own MTP head drafts"
        elif self.dspark and "dspark" not in chosen:
            yield f"--dspark has no effect, because of --draft {','.join(draft)}"
        if scheduler == "cost" and self.given_rules:
            yield f"the cost scheduler ignores {', '.join(self.given_rules)}"
        elif self.dspark_confidence is not None and not confident:
            yield "--dspark-confidence is ignored, because the drafter has no confidence head"
