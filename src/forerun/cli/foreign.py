"""Takes a command line that was written for another engine, or says what to write instead.

docs/migrating.md has the same flags.
"""

import re
from collections import deque
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase

from forerun.config.compat import AUTOMATIC, NEEDLESS, PHRASES, SPELLINGS
from forerun.contracts.errors import SettingsError

_LONG = {"-n": "--tokens", "--max-tokens": "--tokens", "-c": "--ctx", "--context": "--ctx", "-t": "--threads"}

_ADVICE = {
    "--mtp-draft --draft-block-size --verify-width --draft-max --draft-min --spec-draft-n-m*": "the "
    "scheduler sets each draft's length; to cut drafts by a fixed rule, use --dspark-confidence",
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
    "--model-name -a --alias": "requests may give any model name, so leave it out",
    "--fast-rollback": "the default, --rollback journal, never replays; lucebox's way is --rollback "
    "checkpoint",
    "--no-fast-rollback": "use --rollback replay",
    "--ddtree-* --specla*": "the scheduler shapes each tree; --tree-nodes limits its size",
    "--kv-cache-dir": "use --kv-disk-dir",
    "--kv-cache-budget": "use --kv-disk-space-mb",
    "--cache-type-?-draft -ctkd -ctvd": "a drafter's K/V has the model's type, which --kv-type sets",
    "--fa-window": "attention sees all that the model was trained to, so leave it out; --kv-type and --ctx "
    "bound its memory",
    "--ssd-streaming*": "the weights must fit in memory; forerun inspect says whether they do",
    "--gpu-vram": "use --gpu-memory",
    "--gpu-devices --device --*tensor-parallel --role --target-device* --draft-device -mg --main-gpu -ts "
    "--tensor-split -sm --split-mode": "--devices spreads whole layers over cards by their free memory, and "
    "the first has the drafter; serve --replicas runs copies",
    "-ot --override-tensor": "use --n-cpu-moe, --n-cpu-ffn or --gpu-layers",
    "--spec-type": "all the drafters at hand are used; --draft chooses among them",
    "-hff --hf-file": "name the file's type after the repository, as in owner/repo:Q4_K_M",
    "-sysf --system-prompt-file": "give the text itself with --system",
    "--grammar*": "use --json-schema with run, or response_format with the server",
    "--mirostat* --typical* --dry-* --xtc-* --samplers --repeat-last-n": "the samplers are --temp, --top-k, "
    "--top-p, --min-p and the three penalties",
    "--rope-* --yarn-*": "RoPE is scaled as the model's own files say",
    "--lora*": "merge the adapter into the model first",
    "-mm --mmproj --image": "models read only text here",
}

ADVICE = {pattern: advice for patterns, advice in _ADVICE.items() for pattern in patterns.split()}
"""By a flag, or a shell pattern of flags."""


_COMMANDS = {
    "create": "there are no Modelfiles; put settings in forerun.toml, and run a GGUF file by its path",
    "cp": "a model runs by its name or path, and is never copied",
    "push": "upload models with Hugging Face's own tool, hf upload",
    "stop": "run and agent free their model as they exit, and serve unloads idle ones",
    "chat": "forerun run starts a chat",
    "help": "use --help, alone or after a command",
}


class ForeignFlagError(SettingsError):
    """A flag of another engine's that has no counterpart here."""


def respell(arguments: Sequence[str], takes_value: Mapping[str, bool]) -> tuple[list[str], list[str]]:
    """The arguments in Forerun's spelling, and the needless flags that were left out.

    `takes_value` has the command's own flags, which keep their meaning.
    """
    rest = deque(arguments)
    respelled: list[str] = []
    needless: list[str] = []
    while rest and rest[0] != "--":
        word = rest.popleft()
        flag, equals, attached = word.partition("=")
        value = attached if equals else rest[0] if rest else ""
        own = flag if flag in takes_value else SPELLINGS.get(flag, "")
        takes_next = False
        if own == "--mtp" and value[:1] in ("", "-"):
            raise ForeignFlagError("--mtp needs a file; for the model's own MTP head, use --draft mtp")
        if (flag, value) in PHRASES and (flag not in takes_value or (equals and not takes_value[flag])):
            respelled += PHRASES[flag, value]
            takes_next = True
        elif takes_value.get(own) and (equals or rest):
            if value not in AUTOMATIC.get(_LONG.get(own, own), ()):
                respelled += [own, value]
            takes_next = True
        elif own in takes_value:
            respelled.append(own + equals + attached)
        elif flag in NEEDLESS:
            needless.append(flag)
            takes_next = bool((values := NEEDLESS[flag]) and re.fullmatch(values, value))
        else:
            _refuse_if_foreign(flag)
            respelled.append(word)
        if takes_next and not equals:
            rest.popleft()
    return [*respelled, *rest], needless


def _refuse_if_foreign(flag: str) -> None:
    """Before the parser sees it, which would read `-ctkd` as `-c tkd`."""
    for pattern, advice in ADVICE.items():
        if fnmatchcase(flag, pattern):
            raise ForeignFlagError(f"Forerun has no {flag}: {advice}")


def explain(message: str, arguments: Sequence[str]) -> str:
    """The parser's `message`, or a better one."""
    if arguments and arguments[0] in _COMMANDS:
        return f"Forerun has no command {arguments[0]}: {_COMMANDS[arguments[0]]}"
    if arguments and arguments[0].startswith("-"):
        return f"{message}; a command comes first, as in forerun run (see --help)"
    return f"{message} (see --help)"
