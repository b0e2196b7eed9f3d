"""GLM: a tool's name in `<tool_call>`, then its keys and values. Only 4.5 puts each on a line."""

from dataclasses import replace

from forerun.text.tools.dialect import THINK, Dialect, Elements, Start


def _glm(name: str, mark: str, gap: str) -> Dialect:
    return Dialect(
        name=name,
        marks=("<tool_call>", mark),
        starts=(Start(gap + "<tool_call>", ""),),
        heads=("",),
        arguments=Elements(
            key_open="<arg_key>",
            key_close=f"</arg_key>{gap}<arg_value>",
            value_close="</arg_value>",
            gap=gap,
            end="</tool_call>",
        ),
        between=(gap + "<tool_call>",),
        ends=("",),
        thinking=replace(THINK, opens=(gap + "<think>",), gap=""),
    )


GLM45 = _glm("glm4.5", "<arg_key>", "\n")
GLM47 = _glm("glm4.7", "</arg_key><arg_value>", "~")
