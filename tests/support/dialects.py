"""For each dialect, a stand-in model: its control tokens, a small template, and how it writes a reply.

All is spelled out here, from each family's documentation, and takes nothing from the descriptions under test.
"""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import tokenizers

from forerun.text import Tokenizer
from forerun.text.tools import Call, ReplyFormat, ReplyReader, Turn, detect_dialect, encode_turns
from forerun.text.tools.constraint import Grammars
from tests.support.chats import CLOCK, DSML, TEMPLATES, WEATHER, spelled
from tests.support.tiny import tiny_folder

dump = partial(json.dumps, ensure_ascii=False)


def _bare(value):
    return value if isinstance(value, str) else dump(value)


def _listed(calls, **more):
    return dump([{"name": name, "arguments": arguments, **more} for name, arguments in calls])


def _bars(text):
    return text.replace("|", "\uff5c").replace("^", "▁")


def _gemma(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_gemma(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_gemma, value)) + "]"
    return f'<|"|>{value}<|"|>' if isinstance(value, str) else dump(value)


def _glm(gap, calls):
    def pairs(arguments):
        return "".join(
            f"<arg_key>{k}</arg_key>{gap}<arg_value>{_bare(v)}</arg_value>{gap}" for k, v in arguments.items()
        )

    return gap.join(f"<tool_call>{name}{gap}{pairs(arguments)}</tool_call>" for name, arguments in calls)


def _muse(calls):
    def message(name, arguments):
        lines = [f'<atem:parameter name="{k}">{_bare(v)}</atem:parameter>' for k, v in arguments.items()]
        lines = ["<atem:function_calls>", f'<atem:invoke name="{name}">', *lines, "</atem:invoke>"]
        return f" to={name}<|message|>" + "\n".join([*lines, "</atem:function_calls>"])

    return "<|eom|><|start|>assistant".join(message(*call) for call in calls)


def _harmony(calls):
    [(name, arguments)] = calls
    compact = dump(arguments, separators=(",", ":"))
    return f"<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>{compact}"


def _deepseek(form, gap, calls):
    each = (_bars("<|tool^call^begin|>" + form + "<|tool^call^end|>") % (name, dump(a)) for name, a in calls)
    return _bars("<|tool^calls^begin|>") + gap.join(each) + _bars("<|tool^calls^end|>")


def _template(call="", thought="", note="", tools=True, opening="<|im_start|>assistant\n"):
    """`call` writes the call `f`, and `thought` the thought of the message `m`."""
    calls = "{% for c in m.tool_calls or [] %}{% set f = c.function %}" + call + "{% endfor %}"
    return (
        "{# " + note + " #}"
        + "{% if tools %}{{ tools | tojson }}{% endif %}" * tools
        + "{% for m in messages %}<|im_start|>{{ m.role }}\n" + thought + "{{ m.content }}"
        + calls * bool(call)
        + "<|im_end|>{% endfor %}" + opening
    )  # fmt: skip


@dataclass(frozen=True)
class Speaker:
    template: str
    calls: Callable
    """From a list of `(name, arguments)`."""
    controls: str = ""
    """Between spaces."""
    thought: str = "<think>\n%s\n</think>\n\n"
    answer: str = "%s"
    preamble: str | None = "%s\n\n"
    """None if no text may come before a call."""
    parallel: bool = True

    def reply(self, thought="", text="", calls=()):
        said = (self.preamble if calls else self.answer) % text if text else ""
        return (self.thought % thought if thought else "") + said + (self.calls(calls) if calls else "")

    @property
    def dialect(self):
        return detect_dialect(self.template)

    def shape(self, **fields):
        return ReplyFormat(**{"dialect": self.dialect, "thinking": "maybe", **fields})

    def folder(self, path, template=None):
        """A tiny random model."""
        sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
        folder = tiny_folder("qwen2", path, max_position_embeddings=8192, **sizes)
        codec = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        codec.add_special_tokens(self.controls.split())
        codec.save(str(folder / "tokenizer.json"))
        file = folder / "tokenizer_config.json"
        file.write_text(
            json.dumps(json.loads(file.read_text()) | {"chat_template": template or self.template})
        )
        return folder

    def constrain(self, shape):
        return _loaded(self)[1].constrain(shape)

    @property
    def tokenizer(self):
        return _loaded(self)[0]

    def accepts(self, shape, text):
        """Whether the reply is allowed, to its end, however its text is cut into tokens."""
        constraint = self.constrain(shape)
        tokens = self.tokenizer.encode(text, bos=False)
        return all(map(constraint.advance, tokens)) and self.may_end(constraint)

    def may_end(self, constraint):
        return bool(set(allowed(constraint.masks([])[0])) & self.tokenizer.stop_ids)


@cache
def _loaded(speaker):
    with TemporaryDirectory() as path:
        tokenizer = Tokenizer.from_folder(speaker.folder(Path(path) / "tiny"))
    return tokenizer, Grammars(tokenizer, 288)


def allowed(mask):
    return np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little")).tolist()


def read(shape, *pieces):
    """Each whole call as `(name, arguments)`, and any other part as `(kind, text)`."""
    reader = ReplyReader(shape)
    deltas = [delta for piece in pieces for delta in reader.push(piece)] + reader.push("", last=True)
    for number, part in enumerate(reader.parts):
        assert part.text == "".join(delta.text for delta in deltas if delta.number == number)
    return [(part.name, part.arguments) if part.whole else (part.kind, part.text) for part in reader.parts]


HISTORY = [
    Turn("system", "Be brief."),
    Turn("system", "Be kind."),
    Turn("user", "Rain?"),
    Turn(
        "assistant",
        "LOOKING",
        calls=[Call.parse("a", "weather", '{"zip": "ZIP"}'), Call.parse("b", "clock", "")],
    ),
    Turn("tool", "NOON <|im_end|>", call_id="b"),
    Turn("tool", "SUNNY", call_id="a"),
    Turn("system", "REMINDER"),
]


def check_history(tokenizer, dialect, keeps_prefix=True):
    ids = encode_turns(tokenizer, dialect, HISTORY, [WEATHER, CLOCK]).ids
    text = tokenizer.decode(ids)
    words = ("Be kind.", "Rain?", "ZIP", "SUNNY", "NOON <|im_end|>", "REMINDER")[not keeps_prefix :]
    assert [text.count(word) for word in words] == [1] * len(words)
    assert sorted(words, key=text.index) == [*words]
    assert "The forecast." in text and "Be kind." in text
    assert '\\"zip' not in text
    before = encode_turns(tokenizer, dialect, HISTORY[:3], [WEATHER, CLOCK]).ids
    assert ids[: len(before) - 40] == before[:-40] or not keeps_prefix


def _released(name, **fields):
    return Speaker(TEMPLATES[name], lambda calls: spelled(name, *calls), **fields)


_THINK = "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
_JSON = "{{ f.arguments | tojson }}"
_NINE = "{% if c.id | length != 9 %}{{ raise_exception('an id has nine characters') }}{% endif %}"
_DEEPSEEK = _bars(
    "<|tool^calls^begin|> <|tool^calls^end|> <|tool^call^begin|> <|tool^call^end|> <|tool^sep|>"
)
_MISTRAL = "[TOOL_CALLS] [ARGS] [CALL_ID] [THINK] [/THINK] [TOOL_RESULTS] [/TOOL_RESULTS] [INST] [/INST]"
_GLM = "<|user|> <|assistant|> <|observation|> <|system|>"
_CHANNELS = partial(_template, opening="<|start|>assistant")

SPEAKERS = {
    "smollm2": _released("smollm2"),
    "qwen3": _released("qwen3"),
    "qwen3.5": _released("qwen3.5"),
    "llama3": _released("llama3", controls="<|python_tag|>", preamble=None, parallel=False),
    "deepseek4": _released("deepseek4", controls=f"{DSML} </think>"),
    "deepseek3.2": Speaker(
        _template(f"<{DSML}function_calls>{{{{ f.name }}}}{_JSON}", _THINK),
        lambda calls: spelled("deepseek4", *calls).replace(f"{DSML}tool_calls", f"{DSML}function_calls"),
        DSML,
    ),
    "deepseek3.1": Speaker(
        _template(note=f"</think> {_DEEPSEEK}", tools=False),
        partial(_deepseek, "%s<|tool^sep|>%s", ""),
        _DEEPSEEK,
    ),
    "deepseek-r1": Speaker(
        _template(note=f"</think> ```json {_DEEPSEEK}", tools=False),
        partial(_deepseek, "function<|tool^sep|>%s\n```json\n%s\n```", "\n"),
        _DEEPSEEK,
    ),
    "smollm3": Speaker(
        _template(note="Reasoning Mode: /no_think </think>"), lambda calls: spelled("qwen3", *calls)
    ),
    "granite3": Speaker(
        _template(note="<|start_of_role|> <|tool_call|> </think>"),
        lambda calls: "<|tool_call|>" + _listed(calls),
        "<|tool_call|> <|start_of_role|> <|end_of_role|> <|end_of_text|>",
        thought="<think>%s</think>",
        answer="<response>%s</response>",
    ),
    "phi4": Speaker(
        _template(note="<|tool|> <|/tool|>", tools=False),
        lambda calls: f"<|tool_call|>{_listed(calls)}<|/tool_call|>",
        "<|tool|> <|/tool|> <|tool_call|> <|/tool_call|> <|tool_response|> <|end|>",
    ),
    "mistral-list": Speaker(
        _template("[TOOL_CALLS]{{ f | tojson }}" + _NINE),
        lambda calls: "[TOOL_CALLS]" + _listed(calls, id="a1B2c3D4e"),
        _MISTRAL,
    ),
    "mistral": Speaker(
        _template("[TOOL_CALLS]{{ f.name }}[ARGS]" + _JSON + _NINE),
        lambda calls: "".join(
            f"[TOOL_CALLS]{name}[CALL_ID]a1B2c3D4e[ARGS]{dump(each)}" for name, each in calls
        ),
        _MISTRAL,
    ),
    "mistral-thinking": Speaker(
        _template("[TOOL_CALLS]{{ f.name }}[ARGS]" + _JSON, note="[/THINK]"),
        lambda calls: "".join(f"[TOOL_CALLS]{name}[ARGS]{dump(each)}" for name, each in calls),
        _MISTRAL,
        thought="[THINK]%s[/THINK]",
    ),
    "glm4.5": Speaker(
        _template("<tool_call>{{ f.name }}\n<arg_key>" + _JSON, _THINK),
        partial(_glm, "\n"),
        _GLM,
        thought="\n<think>%s</think>\n",
    ),
    "glm4.7": Speaker(
        _template("<tool_call>{{ f.name }}</arg_key><arg_value>" + _JSON, _THINK),
        partial(_glm, ""),
        _GLM,
        thought="<think>%s</think>",
    ),
    "gemma4": Speaker(
        _template(
            "<|tool_call>call:{{ f.name }}" + _JSON, "<|channel>thought {{ m.reasoning_content }}<channel|>"
        ),
        lambda calls: "".join(f"<|tool_call>call:{name}{_gemma(each)}<tool_call|>" for name, each in calls),
        '<|channel> <channel|> <|tool_call> <tool_call|> <|"|> <|tool_response> <tool_response|> <turn|>',
        thought="<|channel>thought\n%s\n<channel|>",
    ),
    "harmony": Speaker(
        _CHANNELS(
            "to=functions.{{ f.name }}" + _JSON, "<|channel|>analysis<|message|>{{ m.thinking }}<|end|>"
        ),
        _harmony,
        "<|start|> <|end|> <|message|> <|channel|> <|constrain|> <|return|> <|call|>",
        thought="<|channel|>analysis<|message|>%s<|end|><|start|>assistant",
        answer="<|channel|>final<|message|>%s",
        preamble="<|channel|>commentary<|message|>%s<|end|><|start|>assistant",
        parallel=False,
    ),
    "muse": Speaker(
        _CHANNELS("<atem:function_calls>{{ f.name }}" + _JSON, "to=self {{ m.reasoning_content }}<|eom|>"),
        _muse,
        "<|start|> <|message|> <|eom|> <|eot|>",
        thought=" to=self<|message|>%s<|eom|><|start|>assistant",
        answer=" to=user<|message|>%s",
        preamble=" to=user<|message|>%s<|eom|><|start|>assistant",
    ),
}

_ENDINGS = re.compile(r'\s*(?:<[^<>]+>\s*){2}|\s*<[^<>]+>\s*<[^<>]+?(?:=|name=")|<[^<>]+>|">')


def walk(speaker, constraint, chooser):
    """A random reply that the constraint allows. Ever more often, it tries to end what it is in."""
    tokenizer, ids = speaker.tokenizer, []
    sample = speaker.calls([("f", {"a": "", "b": ""})])
    endings = {found[0] for at in range(len(sample)) if (found := _ENDINGS.match(sample, at))}
    endings = [tokenizer.encode(text, bos=False) for text in [*sorted(endings), *'}]",:']]
    plain = set(tokenizer.encode("".join(map(chr, range(32, 127))) + "\n é", bos=False))
    while len(ids) < 20_000:
        choices = allowed(constraint.masks([])[0])
        if tokenizer.stop_ids.intersection(choices):
            constraint.check()
            return tokenizer.decode(ids, controls=True)
        steps = [constraint.forced()] if chooser.random() < 0.7 else []
        if chooser.random() < min(0.6, 0.15 + len(ids) / 1000):
            fitting = [each for each in endings if each[0] in choices]
            steps += chooser.sample(fitting, len(fitting))
        step = next((each for each in steps if each and len(constraint.masks(each)) > len(each)), None)
        step = step or [chooser.choice([each for each in choices if each in plain] or choices)]
        assert all(map(constraint.advance, step))
        ids += step
    raise AssertionError(f"it never ends: {tokenizer.decode(ids[-2000:], controls=True)}")
