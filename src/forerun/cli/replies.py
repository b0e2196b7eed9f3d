"""Prints a reply: as streamed text, or as a JSON record."""

import math
from typing import TYPE_CHECKING, Any

from forerun.cli import terminal

if TYPE_CHECKING:
    from forerun.api import LLM, Completion, Stream


def write_stream(stream: "Stream") -> "Completion":
    """The text as it comes, ended by a newline however it ends."""
    piece = ""
    try:
        for piece in stream:
            terminal.write(piece)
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
    return record


def write_logprobs(llm: "LLM", completion: "Completion") -> None:
    def spelled(token: int) -> str:
        return repr(llm.tokenizer.piece(token).decode(errors="backslashreplace"))

    if completion.logprobs:
        rows = [("id", "token", "logprob", "likeliest")]
        for each in completion.logprobs:
            top = "  ".join(f"{spelled(token)} {logprob:.3f}" for token, logprob in each.top)
            rows.append((str(each.token), spelled(each.token), f"{each.logprob:.3f}", top))
        terminal.write_table(rows, "><><")


def filled_context(llm: "LLM", completion: "Completion") -> bool:
    return completion.finish_reason == "length" and len(completion.tokens) != llm.settings.max_tokens


def note_stats(completion: "Completion") -> None:
    stats = completion.stats
    terminal.note(
        f"prompt {completion.prompt_tokens} tokens ({stats.cached_tokens} cached) "
        f"at {stats.prefill_tps:.1f} t/s; "
        f"reply {len(completion.tokens)} tokens at {stats.gen_tps:.1f} t/s; "
        f"{stats.cycles} cycles, {stats.tokens_per_cycle:.2f} tokens a cycle, "
        f"{stats.accepted_draft} of {stats.proposed} drafts accepted; seed {completion.seed}"
    )
