"""Tools, the thinking switch and the effort, under templates that name or limit them in their own ways."""

import json

import pytest

from forerun import ModelError, PromptError
from forerun.text import ChatTemplate, Tokenizer, read_template
from tests.support.vocabularies import AWKWARD_TOOLS, TOOLS, WITH_CALL, gguf_keys

HELLO = [{"role": "user", "content": "Hi"}]

STRICT_EFFORT = (
    "{% set level = reasoning_effort | default('xhigh') %}"
    "{% if enable_thinking is false %}off"
    "{% elif level not in ('low', 'medium', 'xhigh') %}{{ raise_exception('no such effort') }}"
    "{% else %}{{ level }}{% endif %}"
)
PRINTED_EFFORT = "{{ reasoning_strength | default('high') }}"

TYPED_TOOLS = """
{%- macro name(schema) -%}
  {%- if schema.type in ('string', 'integer', 'number', 'array', 'object') -%}{{ schema.type }}
  {%- else -%}{% for each in schema.type %}{{ name({'type': each}) }}{% endfor %}
  {%- endif -%}
{%- endmacro -%}
{%- for tool in tools -%}
  {{ tool.function.name + ': ' + tool.function.description }}
  {%- for key, schema in tool.function.parameters.properties.items() %} {{ key }}={{ name(schema) }}
  {%- endfor -%}
{%- endfor -%}
"""
"""Like real ones, it needs a description, and never finishes with a type that it does not know."""


def render(source, **variables):
    return ChatTemplate(source).render(HELLO, **variables)


@pytest.mark.parametrize(
    ("source", "off", "on"),
    [
        ("{{ 'think' if thinking else 'answer' }}", "answer", "think"),
        ("{{ thinking_mode }}", "disabled", "enabled"),
        ("{{ 'think' if enable_thinking else 'answer' }} {{ thinking }}", "answer ", "think "),
        ("{% set thinking = messages[0].thinking %}{{ thinking }}{{ reasoning }}", "False", "True"),
        (PRINTED_EFFORT, "low", "high"),
    ],
)
def test_the_thinking_switch_reaches_the_variable_that_the_template_reads(source, off, on):
    assert [render(source, enable_thinking=thinks) for thinks in (False, True)] == [off, on]


def test_a_templates_own_variable_wins_if_it_is_given():
    assert render("{{ thinking }}", enable_thinking=True, thinking=False) == "False"
    assert render(PRINTED_EFFORT, reasoning_effort="low", reasoning_strength="xhigh") == "xhigh"


@pytest.mark.parametrize(
    ("asked", "strict", "printed"),
    [
        ("none", "low", "low"),
        ("minimal", "low", "low"),
        ("low", "low", "low"),
        ("medium", "medium", "medium"),
        ("high", "xhigh", "high"),
        ("xhigh", "xhigh", "high"),
        ("max", "xhigh", "high"),
    ],
)
def test_effort_goes_to_the_nearest_level_that_the_template_takes(asked, strict, printed):
    assert render(STRICT_EFFORT, reasoning_effort=asked) == strict
    assert render(STRICT_EFFORT, reasoning_effort=asked, enable_thinking=False) == "off"
    assert render(PRINTED_EFFORT, reasoning_effort=asked) == printed
    assert render("{{ reasoning_effort }}", reasoning_effort=asked) == asked


def test_a_word_that_is_no_level_is_left_to_the_template():
    with pytest.raises(PromptError, match="no such effort"):
        render(STRICT_EFFORT, reasoning_effort="hihg")


@pytest.mark.parametrize("name", ["tools", "xml_tools", "available_tools"])
def test_tools_reach_the_variable_that_the_template_reads(name):
    template = ChatTemplate(f"{{{{ {name} | tojson }}}}")
    assert template.shows_tools
    assert json.loads(template.render(HELLO, tools=TOOLS)) == TOOLS
    assert not ChatTemplate(f"{{{{ 'some' if {name} }}}}").shows_tools


@pytest.mark.parametrize("tool", AWKWARD_TOOLS)
def test_any_schema_renders(tool):
    assert render(TYPED_TOOLS, tools=[tool]).startswith("weather: ")
    assert json.loads(render("{{ tools | tojson }}", tools=[tool])) == [tool]


def test_a_list_of_types_is_shown_as_its_first():
    tool = {"function": {"name": "f", "parameters": {"properties": {"a": {"type": ["null", "integer"]}}}}}
    assert render(TYPED_TOOLS, tools=[tool]) == "f:  a=integer"


def test_a_template_that_pastes_arguments_gets_them_as_text():
    template = ChatTemplate("{{ 'with ' + messages[-2].tool_calls[0].function.arguments }}")
    assert template.render(WITH_CALL) == 'with {"city": "Köln"}'


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("{% for tool in tools %}{% endfor %}none", "none"),
        ("{% set seen = [] %}{% set _ = seen.append(1) %}{{ seen }}{{ seen.pop() }}", "[1]1"),
        ("{{ messages | map(attribute='role') | tojson }}", '["user"]'),
        ("{{ 9007199254740991 | string }}", "9007199254740991"),
    ],
)
def test_habits_of_real_templates(source, expected):
    assert render(source) == expected


@pytest.mark.parametrize("name", ["mine.jinja", "tokenizer_config.json"])
def test_a_users_template_replaces_the_models(folder, tmp_path, name):
    source = "{{ bos_token }}Q: {{ messages[0].content }}\nA:"
    text = json.dumps({"chat_template": source}) if name.endswith("json") else source
    (tmp_path / name).write_text(text, "utf-8-sig", newline="\r\n")
    keys = gguf_keys(folder) | {"tokenizer.chat_template.tool_use": "tools"}
    for tokenizer in (
        Tokenizer.from_folder(folder, chat_template=read_template(tmp_path / name)),
        Tokenizer.from_gguf(keys, "tiny.gguf", chat_template=read_template(tmp_path / name)),
    ):
        assert (
            tokenizer.decode(tokenizer.encode_chat(HELLO, tools=TOOLS), controls=True)
            == "<|im_start|>Q: Hi\nA:"
        )


@pytest.mark.parametrize(("name", "text"), [("a.jinja", " \n"), ("a.json", "{}"), ("a.json", None)])
def test_a_file_without_a_template_is_named(tmp_path, name, text):
    if text:
        (tmp_path / name).write_text(text)
    with pytest.raises(ModelError, match=name):
        read_template(tmp_path / name)
