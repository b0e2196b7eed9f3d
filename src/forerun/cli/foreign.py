"""What to say to a command line that was written for ds4 or lucebox. docs/migrating.md has the same flags."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

_ADVICE = {
    "--mtp-draft --draft-block-size --verify-width": "the scheduler sets each draft's length; to cut drafts "
    "by a fixed rule, use --dspark-confidence",
    "--mtp-margin --mtp-exact-sampling": "a draft is accepted only if it is the model's own token, so leave "
    "it out",
    "--dspark-strict --quality": "speculation changes no token here (except on metal), so leave it out; "
    "--draft none decodes plainly",
    "--mtp-timing": "use --draft mtp --stats",
    "--power": "nothing limits the duty cycle; on the CPU, use fewer --threads",
    "--warm-weights": "weights are always loaded before the first prompt, so leave it out",
    "--think-level": "use --nothink, --think or --think-max",
    "--inspect": "use the command forerun inspect",
    "--dump-tokens": "use llm.tokenizer in Python; --json has the prompt's length and the reply's ids",
    "--dump-logits --dump-logprobs --logprobs-top-k": "use --logprobs N --json",
    "--trace": "use --verbose, --stats or --profile, which write to stderr",
    "--non-interactive": "give the task with -p or on stdin; --yes allows changes without asking",
    "--chdir": "use --workspace for the agent, and otherwise cd",
    "--cors": "use --allow-origin URL, or --allow-origin '*' for every page",
    "--no-cors": "CORS is off unless --allow-origin is given, so leave it out",
    "--batched-session --max-concurrency": "use --sequences",
    "--prefill-chunk --chunk --paged-attention": "the engine pages and chunks by itself, so leave it out",
    "--max-ctx": "use --ctx",
    "--default-max-tokens": "use --tokens",
    "--model-name": "requests may give any model name, so leave it out",
    "--fast-rollback": "the default, --rollback journal, never replays; lucebox's way is --rollback "
    "checkpoint",
    "--no-fast-rollback": "use --rollback replay",
    "--ddtree* --specla*": "drafts are chains, not trees, so leave it out",
    "--kv-cache-dir": "use --kv-disk-dir",
    "--kv-cache-budget": "use --kv-disk-space-mb",
    "--cache-type-? --fa-window": "K/V is always F16 and whole, so leave it out; --ctx bounds its size",
    "--ssd-streaming*": "the weights must fit in memory; forerun inspect says whether they do",
    "--gpu-* --*tensor-parallel --role --target-device* --draft-device": "a model runs on one device, which "
    "--backend chooses; serve --replicas runs copies on several",
}

ADVICE = {pattern: advice for patterns, advice in _ADVICE.items() for pattern in patterns.split()}
"""By a flag, or a shell pattern of flags."""


def explain(message: str, unknown: str | None, arguments: Sequence[str]) -> str:
    """The parser's `message`, or a better one. `unknown` is the flag that it did not know, if it met one."""
    for pattern, advice in ADVICE.items():
        if unknown and fnmatchcase(unknown, pattern):
            return f"Forerun has no {unknown}: {advice}"
    for flag, value in zip(arguments, [*arguments[1:], "-"], strict=False):
        if flag == "--mtp" and value.startswith("-"):
            return "--mtp needs a file; for the model's own MTP head, use --draft mtp"
    if "unexpected extra argument" in message:
        return f"{message}; a model goes after -m, and a prompt in quotes after -p (see --help)"
    return f"{message} (see --help)"
