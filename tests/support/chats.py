"""Chat templates with the tool and thinking syntax of real families, and tools to try them with."""

import json

from forerun.config.settings import Settings
from forerun.generation.chat import ChatModel
from forerun.loading.plan import LoadPlan
from forerun.text.tools import Tool
from tests.support.tiny import TEMPLATE, tiny_folder

DSML = "\uff5cDSML\uff5c"

_CHATML = """\
{%- if tools %}<|im_start|>system
{{ tools | tojson }}<|im_end|>
{% endif %}
{%- for m in messages %}
{%- if m.role == "system" and not loop.first %}{{ raise_exception("a late system message") }}{% endif -%}
<|im_start|>{{ m.role }}
{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}
{%- for call in m.tool_calls or [] %}CALL{% endfor %}<|im_end|>
{% endfor %}<|im_start|>assistant
{% if enable_thinking is false %}<think>

</think>

{% else %}OPENING{% endif %}"""

TEMPLATES = {
    "smollm2": TEMPLATE,
    "qwen3": _CHATML.replace("OPENING", "").replace(
        "CALL", "<tool_call>{{ call.function | tojson }}</tool_call>"
    ),
    "qwen3.5": _CHATML.replace("OPENING", "<think>\n").replace(
        "CALL",
        "<tool_call><function={{ call.function.name }}>{% for k, v in call.function.arguments | items %}"
        "<parameter={{ k }}>{{ v }}</parameter>{% endfor %}</function></tool_call>",
    ),
    "deepseek4": _CHATML.replace("OPENING", "<think>").replace("CALL", DSML + "{{ call.function | tojson }}"),
    "llama3": """\
{{ tools | tojson }}{% for m in messages %}
{%- if m.role == "tool" %}<|start_header_id|>ipython {% else %}<|start_header_id|>{{ m.role }} {% endif %}
{%- if "tool_calls" not in m %}{{ m.content }}
{%- elif m.tool_calls | length > 1 %}{{ raise_exception("one call at a time") }}
{%- else %}{{ m.tool_calls[0].function | tojson }}{% endif %}<|im_end|>
{%- endfor %}<|start_header_id|>assistant """,
}

WEATHER_SCHEMA = {
    "type": "object",
    "properties": {
        "zip": {"type": "string", "maxLength": 40},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
        "metric": {"type": "boolean"},
        "hours": {"$ref": "#/$defs/hours"},
        "unit": {"enum": ["C", "F"]},
    },
    "required": ["zip", "days"],
    "$defs": {"hours": {"type": "array", "items": {"enum": [6, 12, 18]}, "maxItems": 3}},
}
WEATHER = Tool("weather", "The forecast.", WEATHER_SCHEMA)
CLOCK = Tool("clock", "The time.")


def chat_folder(dialect, path, **config):
    """A tiny random model with one of `TEMPLATES`."""
    folder = tiny_folder("qwen2", path, **config)
    file = folder / "tokenizer_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"chat_template": TEMPLATES[dialect]}))
    return folder


def spelled(dialect, *calls):
    """`(name, arguments)` pairs, as each family's documentation writes them."""

    def dump(name, key, arguments):
        return json.dumps({"name": name, key: arguments}, ensure_ascii=False)

    def tagged(name, arguments):
        values = {k: v if isinstance(v, str) else json.dumps(v) for k, v in arguments.items()}
        elements = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
        return f"<function={name}>\n{elements}</function>"

    def invoked(name, arguments):
        lines = [f'<{DSML}invoke name="{name}">']
        for key, value in arguments.items():
            flag, text = ("true", value) if isinstance(value, str) else ("false", json.dumps(value))
            lines.append(f'<{DSML}parameter name="{key}" string="{flag}">{text}</{DSML}parameter>')
        return "\n".join([*lines, f"</{DSML}invoke>"])

    if dialect == "deepseek4":
        return "\n".join([f"<{DSML}tool_calls>", *(invoked(*call) for call in calls), f"</{DSML}tool_calls>"])
    if dialect == "llama3":
        [(name, arguments)] = calls
        return dump(name, "parameters", arguments)
    if dialect == "smollm2":
        return f"<tool_call>[{', '.join(dump(name, 'arguments', each) for name, each in calls)}]</tool_call>"
    bodies = [
        tagged(name, each) if dialect == "qwen3.5" else dump(name, "arguments", each) for name, each in calls
    ]
    return "\n".join(f"<tool_call>\n{body}\n</tool_call>" for body in bodies)


def chat_model(folder, **settings):
    return ChatModel(LoadPlan(Settings.resolve({"model": folder, "threads": 1, "port": 0, **settings})))
