"""Llama 3: a reply that is one JSON call and nothing else."""

from forerun.text.tools.dialect import Dialect, Start
from forerun.text.tools.dialects.json_calls import HEADS, NAMED

_LEADS = ("~" + NAMED, '~{~"type": "function", "name": "')

LLAMA3 = Dialect(
    name="llama3",
    marks=("<|start_header_id|>ipython",),
    starts=tuple(Start(opener, lead) for opener in ("", "<|python_tag|>") for lead in _LEADS),
    heads=HEADS[::-1],
    between=(),
    ends=("~}",),
)
