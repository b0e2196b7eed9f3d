"""Prints a reply: as streamed text, or as a JSON record."""

import math
import sys
from functools import partial
from typing import TYPE_CHECKING, Any

from forerun.cli import profile, terminal
from forerun.cli.display import ReplyDisplay

if TYPE_CHECKING:
    from forerun.config.settings import Settings
    from forerun.engine import Cycle
    from forerun.generation.chat import ChatModel
    from forerun.generation.completion import Completion
    from forerun.llm import LLM, Stream


def write_stream(stream: "Stream", settings: "Settings", prose: bool = True) -> "Completion":
    """The reply as it comes, ended by a newline. A pipe gets its exact text, thought and all."""
    apart = settings.hide_thinking or (sys.stdout.isatty() and not (settings.plain or settings.raw_prompt))
    with stream, ReplyDisplay(settings, prose=prose and not settings.raw_prompt) as display:
        for kind, piece in stream.parts() if apart else (("text", piece) for piece in stream):
            display.show(kind, piece)
    completion = stream.result()
    if not completion.text:
        terminal.write("\n")
    return completion


def _finite(value: float) -> float | None:
    """JSON has no infinity."""
    return float(value) if math.isfinite(value) else None


def as_record(completion: "Completion") -> dict[str, Any]:
    record = {
        "text": completion.text,
        "tokens": completion.tokens,
        "prompt_tokens": completion.prompt_tokens,
        "finish_reason": completion.finish_reason,
        "seed": completion.seed,
        "prefill_tps": completion.stats.prefill_tps,
        "gen_tps": completion.stats.gen_tps,
        "stats": completion.stats.as_dict(),
    }
    if completion.reasoning:
        record |= {"content": completion.content, "reasoning": completion.reasoning}
    if completion.logprobs is not None:
        record["logprobs"] = [
            {
                "token": each.token,
                "logprob": _finite(each.logprob),
                "top": [{"token": token, "logprob": _finite(logprob)} for token, logprob in each.top],
            }
            for each in completion.logprobs
        ]
    if completion.profile:
        record["profile"] = profile.as_record(completion)
    return record


def _spelled(llm: "LLM | ChatModel", token: int) -> str:
    return (
        repr(llm.tokenizer.piece(token).decode(errors="backslashreplace"))
        if llm.has_tokenizer
        else str(token)
    )


def write_logprobs(llm: "LLM", completion: "Completion") -> None:
    spelled = partial(_spelled, llm)
    if completion.logprobs:
        rows = [("id", "token", "logprob", "likeliest")]
        for each in completion.logprobs:
            top = "  ".join(f"{spelled(token)} {logprob:.3f}" for token, logprob in each.top)
            rows.append((str(each.token), spelled(each.token), f"{each.logprob:.3f}", top))
        terminal.write_table(rows, "><><")


def filled_context(settings: "Settings", completion: "Completion") -> bool:
    return completion.finish_reason == "length" and len(completion.tokens) != settings.max_tokens


def note_reports(
    llm: "LLM | ChatModel", completion: "Completion", settings: "Settings | None" = None
) -> None:
    """What `--verbose`, `--stats` and `--profile` ask for, in `settings` or else in the model's own."""
    settings = settings or llm.settings
    for number, cycle in enumerate(completion.cycles or (), 1):
        terminal.note(f"cycle {number}: {_cycle_line(llm, cycle)}")
    if settings.stats or settings.verbose:
        _note_speed(completion)
    if settings.stats:
        _note_speculation(completion)
    if settings.rollback_diag:
        _note_rollbacks(settings, completion)
    if completion.profile:
        profile.note(completion)


def _cycle_line(llm: "LLM | ChatModel", cycle: "Cycle") -> str:
    """Each guess is marked + (accepted), - (rejected) or ? (not verified). Side branches are in brackets."""
    (draft, length, skipped), accepted, path = cycle.proposal, cycle.accepted, cycle.path
    ratings, parents, source = draft.confidences or draft.chances, draft.parent_of_each, ""

    def after(parent: int) -> list[str]:
        children = [guess for guess, each in enumerate(parents) if each == parent]
        sides = [f"[{' '.join(starting_at(guess))}]" for guess in children[1:]]
        return sides + starting_at(children[0]) if children else []

    def starting_at(guess: int) -> list[str]:
        nonlocal source
        named, source = [draft.sources[guess]] * (draft.sources[guess] != source), draft.sources[guess]
        mark = "+" if guess in path else "-" if guess < length else "?"
        return [*named, f"{mark}{_spelled(llm, draft.tokens[guess])} {ratings[guess]:.2f}", *after(guess)]

    words = after(-1)
    words.append(f"({accepted} of {length} accepted)" if length else f"({skipped or 'no draft'})")
    return " ".join([*words, *(f"then {_spelled(llm, token)}" for token in cycle.tokens[accepted:])])


def _note_rollbacks(settings: "Settings", completion: "Completion") -> None:
    """As lucebox prints them."""
    policy, counts = settings.rollback_policy, completion.stats.rollbacks
    rows = counts.pop("accept_hist")
    bins = [f"{n}:{rows.get(str(n), 0)}" for n in range(1, 16)]
    bins.append(f"16+:{sum(count for n, count in rows.items() if int(n) >= 16)}")
    fields: dict[str, object] = {"mode": policy.mode, "checkpoint": "F32" if policy.f32 else "default"}
    fields |= {"threshold": policy.threshold, **counts, "accept_hist": ",".join(bins)}
    terminal.note(" ".join(["[chain-rollback-policy]", *(f"{key}={value}" for key, value in fields.items())]))


def speed_rows(completion: "Completion") -> list[tuple[str, str]]:
    stats = completion.stats
    return [
        (
            "prompt",
            f"{completion.prompt_tokens} tokens ({stats.cached_tokens} cached) "
            f"at {stats.prefill_tps:.1f} t/s",
        ),
        ("reply", f"{len(completion.tokens)} tokens at {stats.gen_tps:.1f} t/s"),
        (
            "speculation",
            f"{stats.cycles} cycles, {stats.tokens_per_cycle:.2f} tokens a cycle, "
            f"{stats.accepted_draft} of {stats.proposed} drafts accepted",
        ),
        ("seed", str(completion.seed)),
    ]


def _note_speed(completion: "Completion") -> None:
    terminal.note(
        "prompt {prompt}; reply {reply}; {speculation}; seed {seed}".format_map(dict(speed_rows(completion)))
    )


def _note_speculation(completion: "Completion") -> None:
    stats = completion.stats
    report = stats.as_dict()
    counts = "proposed accepted_draft full partial miss_first no_draft scheduler_skips tail_skips"
    counts += " tree_cycles branch_cycles"
    words = [
        f"cycles={stats.cycles - stats.tail_skips}",  # as ds4 counts them
        f"accept_rate={stats.accept_rate:.2f}% avg_accept={stats.avg_accept:.3f}",
        *(f"{key}={report[key]}" for key in counts.split()),
        "time_ms",
        *(f"{key.removesuffix('_ms')}={value:.1f}" for key, value in report.items() if key.endswith("_ms")),
        *(
            f"{key}={','.join(f'{length}:{count}' for length, count in report[key].items()) or 'none'}"
            for key in ("draft_len_hist", "accepted_len_hist")
        ),
    ]
    terminal.note(f"speculation: {' '.join(words)}")
