"""SmolLM2's list of JSON calls, which also serves every template that knows no tools, such as Gemma 3's."""

from forerun.text.tools.dialect import Dialect, Start
from forerun.text.tools.dialects.json_calls import HEADS, LIST_BETWEEN, LIST_END, LIST_LEAD

FALLBACK = Dialect(
    name="smollm2",
    marks=(),
    starts=(Start("<tool_call>", LIST_LEAD),),
    heads=HEADS,
    between=(LIST_BETWEEN,),
    ends=(LIST_END + "~</tool_call>",),
    spells_calls=True,
    result_prefix="The call returned:\n",  # in tags, small models only echo it
    tools_prompt="""\
You can call functions. These are the tools you have access to:
<tools>$tools</tools>

To call one or more of them, reply with nothing but a list in this format:
$example
When no call is needed, answer in plain text.""",
)
