"""JSON schemas, resolved once into a graph that every dialect's grammar and the reader share."""

from forerun.text.tools.schema.nodes import (
    ANY,
    ANY_OBJECT,
    Array,
    Const,
    Node,
    Number,
    Object,
    String,
    Variant,
    admits,
)
from forerun.text.tools.schema.resolver import Resolved, resolve

__all__ = [
    "ANY",
    "ANY_OBJECT",
    "Array",
    "Const",
    "Node",
    "Number",
    "Object",
    "Resolved",
    "String",
    "Variant",
    "admits",
    "resolve",
]
