"""An element for each function and parameter: Qwen3-Coder, and Qwen3.5 and its successors."""

from forerun.text.tools.dialect import Dialect, Elements, Start

# Qwen3-Coder sometimes leaves out the `<tool_call>` tags.
QWEN35 = Dialect(
    name="qwen3.5",
    marks=("<tool_call>", "<function=", "<parameter="),
    starts=(Start("<tool_call>", "\n<function="), Start("<function=", "")),
    heads=(">",),
    arguments=Elements(
        key_open="<parameter=", key_close=">", frame="\n", value_close="</parameter>", end="</function>"
    ),
    between=(
        "\n</tool_call>\n<tool_call>\n<function=",
        "\n</tool_call>\n<function=",
        "\n<tool_call>\n<function=",
        "\n<function=",
    ),
    ends=("\n</tool_call>", ""),
)
