"""What Numba needs to compile kernels: 16-lane vector types, pointers, and argument records."""

import inspect
import operator
import typing
from collections.abc import Callable
from typing import Any, TypeAlias

import numba
from llvmlite import ir as llvm_ir
from numba import types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from forerun.backends.cpu.kernels import ir
from forerun.backends.cpu.kernels.frontend import Pipeline
from forerun.backends.cpu.kernels.ir import Value

Vector: TypeAlias = Any
Pointer: TypeAlias = Any
"""Indexed like an array, without bounds."""

_OPTIONS = {"error_model": "numpy", "_nrt": False}  # no exceptions and no allocation: nothing needs Python
helper = numba.njit(
    no_cpython_wrapper=True,
    no_cfunc_wrapper=True,
    forceinline=True,  # or each level of calls would optimise the same code again
    pipeline_class=Pipeline,
    **_OPTIONS,
)


class VectorType(types.Type):
    def __init__(self, element: Any, llvm: Any) -> None:
        self.element, self.llvm = element, llvm
        super().__init__(f"vector[{element}]")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: VectorType) -> None:
        super().__init__(manager, kind, kind.llvm)


floats, ints = VectorType(types.float32, ir.FLOATS), VectorType(types.int32, ir.INTS)
mask = VectorType(types.boolean, ir.MASK)


def _coerce(context: Any, value: Any, given: Any, wanted: Any) -> Value:
    """Convert a scalar to the wanted type, spreading it over the lanes if that is a vector."""
    if wanted is None or isinstance(given, VectorType):
        return Value(value)
    if isinstance(wanted, VectorType):
        return ir.like(_coerce(context, value, given, wanted.element), wanted.llvm)
    return Value(context.cast(ir.builder(), value, given, wanted))


def generated(result: Any, *parameters: Any) -> Callable[[Callable[..., Any]], Any]:
    """Make a function of `ir.Value`s callable from kernels, where it is inlined.

    A parameter type of None takes anything. `result` may be a plain function of the argument types.
    """

    def decorate(function: Callable[..., Any]) -> Any:
        def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            with ir.building(builder):
                triples = zip(arguments, signature.args, parameters, strict=True)
                value = function(*(_coerce(context, *triple) for triple in triples))
            return context.get_dummy_value() if value is None else value.llvm

        def typer(_context: Any, *given: Any) -> Any:
            return (result(*given) if inspect.isfunction(result) else result)(*given), lower

        names = ["_context", *inspect.signature(function).parameters]
        positional = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in names]
        typer.__signature__ = inspect.Signature(positional)  # type: ignore[attr-defined]
        return intrinsic(typer)

    return decorate


def _define_operator(symbol: Any, apply: Callable[[Value, Value], Value], result: Any = None) -> None:
    def vector_of(left: Any, right: Any) -> Any:
        return next((kind for kind in (left, right) if isinstance(kind, VectorType)), None)

    @type_callable(symbol)
    def _typer(_context: Any) -> Any:
        return lambda left, right: vector_of(left, right) and (result or vector_of(left, right))

    @lower_builtin(symbol, VectorType, VectorType)
    @lower_builtin(symbol, VectorType, types.Number)
    @lower_builtin(symbol, types.Number, VectorType)
    def _lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        with ir.building(builder):
            kind = vector_of(*signature.args)
            left, right = (
                _coerce(context, *pair, kind) for pair in zip(arguments, signature.args, strict=True)
            )
            return apply(left, right).llvm


def _comparison(relation: str) -> Callable[[Value, Value], Value]:
    return lambda left, right: left.compare(relation, right)


for _name in "add", "sub", "mul", "truediv", "and", "or", "xor", "lshift", "rshift":
    _define_operator(getattr(operator, f"__{_name}__"), getattr(Value, f"__{_name}__"))
    _define_operator(getattr(operator, f"__i{_name}__"), getattr(Value, f"__{_name}__"))
for _name, _relation in {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "=="}.items():
    _define_operator(getattr(operator, _name), _comparison(_relation), mask)


def _numba_type(annotation: Any) -> Any:
    if annotation in (int, float):
        return types.int64 if annotation is int else types.float64
    if typing.get_origin(annotation) is typing.Annotated:
        return types.CPointer(numba.from_dtype(typing.get_args(annotation)[1]))
    record = typing.get_origin(annotation) or annotation
    hints = typing.get_type_hints(record, include_extras=True)
    if record is not annotation:  # a View, whose data has the type in brackets
        hints["data"] = typing.Annotated[Any, typing.get_args(annotation)[0]]
    return types.NamedTuple([_numba_type(hint) for hint in hints.values()], record)


def reader(record: type) -> Any:
    """A function for kernels that loads a record of `calls.py` from its address."""
    kind = _numba_type(record)

    @intrinsic
    def read(_context: Any, address: Any) -> Any:
        def lower(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
            layout = context.get_value_type(kind)
            return builder.load(builder.inttoptr(arguments[0], llvm_ir.PointerType(layout)))

        return kind(types.int64), lower

    return read


def entry(function: Callable[[int, int, Pointer], int]) -> Callable[[], Any]:
    """Give a function the one signature that native code calls. The result compiles it."""
    signature = types.int64(types.int64, types.int64, types.CPointer(types.float32))
    return lambda: numba.cfunc(signature, error_model="numpy", pipeline_class=Pipeline)(function)


@helper
def _rows_of_first(arguments: Any) -> int:
    return arguments[0].length[0]


def kernel(record: type, tasks: Any = _rows_of_first) -> Callable[[Callable[[Any, int, Pointer], None]], Any]:
    """Declare `body(arguments, task, scratch)`. By default a task is a row of the first argument.

    Asked for task -1, the compiled kernel returns the number of tasks instead.
    """

    def decorate(body: Callable[[Any, int, Pointer], None]) -> Any:
        read, run = reader(record), helper(body)

        def start(address: int, task: int, scratch: Pointer) -> int:
            if task < 0:
                return tasks(read(address))
            run(read(address), task, scratch)
            return 0

        return entry(start)

    return decorate
