"""Prints a reply: as streamed text, or as a JSON record."""

import math
from functools import partial
from typing import TYPE_CHECKING, Any

from forerun.cli import profile, terminal

if TYPE_CHECKING:
    from forerun.config.settings import Settings
    from forerun.engine import Cycle
    from forerun.generation.reply import Completion
    from forerun.llm import LLM, Stream

COLOURS = {"dspark": "32", "mtp": "35", "lookup": "36", "model": "33"}
"""Green, magenta, cyan and yellow."""


def write_stream(stream: "Stream") -> "Completion":
    """The text as it comes, ended by a newline however it ends."""
    piece = ""
    try:
        for piece in stream:
            terminal.write(piece, COLOURS.get(getattr(piece, "source", ""), ""))
    finally:
        stream.close()
        if not piece.endswith("\n"):
            terminal.write("\n")
    return stream.result()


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


def _spelled(llm: "LLM", token: int) -> str:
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


def filled_context(llm: "LLM", completion: "Completion") -> bool:
    return completion.finish_reason == "length" and len(completion.tokens) != llm.settings.max_tokens


def note_reports(llm: "LLM", completion: "Completion") -> None:
    """What `--verbose`, `--stats` and `--profile` ask for."""
    for number, cycle in enumerate(completion.cycles or (), 1):
        terminal.note(f"cycle {number}: {_cycle_line(llm, cycle)}")
    if llm.settings.stats:
        _note_stats(completion)
    if llm.settings.rollback_diag:
        _note_rollbacks(llm.settings, completion)
    if completion.profile:
        profile.note(completion)


def _cycle_line(llm: "LLM", cycle: "Cycle") -> str:
    """Each guess is marked + (accepted), - (rejected) or ? (not verified)."""
    (draft, length, skipped), accepted = cycle.proposal, cycle.accepted
    words, source = [], ""
    for k, (token, rating) in enumerate(zip(draft.tokens, draft.confidences or draft.chances, strict=True)):
        if draft.sources[k] != source:
            words.append(source := draft.sources[k])
        words.append(
            f"{'+' if k < accepted else '-' if k < length else '?'}{_spelled(llm, token)} {rating:.2f}"
        )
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


def _note_stats(completion: "Completion") -> None:
    stats = completion.stats
    terminal.note(
        f"prompt {completion.prompt_tokens} tokens ({stats.cached_tokens} cached) "
        f"at {stats.prefill_tps:.1f} t/s; "
        f"reply {len(completion.tokens)} tokens at {stats.gen_tps:.1f} t/s; "
        f"{stats.cycles} cycles, {stats.tokens_per_cycle:.2f} tokens a cycle, "
        f"{stats.accepted_draft} of {stats.proposed} drafts accepted; seed {completion.seed}"
    )
    report = stats.as_dict()
    counts = "proposed accepted_draft full partial miss_first no_draft scheduler_skips tail_skips"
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
