"""Says where each element of a function's result comes from, if the function only moves elements.

It evaluates the function's own expressions in NumPy, with each input element's origin in the place of its value.
"""

from __future__ import annotations

import math
import operator
from typing import Any, Callable, Dict, List, NamedTuple, Optional, Sequence, Tuple

import numpy as np

from tkd_agent.copies.pattern import OFFSET_BITS
from tkd_agent.engines.common.dialect import dtype_of, loaded_tensor
from tkd_agent.graph.executable import Argument

_MOST_ELEMENTS = 1 << 23  # in a tensor; each takes 8 bytes here, several times over
_NO_INPUT = -1  # the origin of a literal
_BINARY: Dict[str, Callable[[Any, Any], Any]] = {
    "Add": operator.add, "Sub": operator.sub, "Mul": operator.mul, "FloorDiv": operator.floordiv,
    "FloorMod": operator.mod, "Min": np.minimum, "Max": np.maximum, "LT": operator.lt, "LE": operator.le,
    "GT": operator.gt, "GE": operator.ge, "EQ": operator.eq, "NE": operator.ne, "And": np.logical_and,
    "Or": np.logical_or,
}  # fmt: skip
_ROUNDINGS = {"floor": np.floor, "ceil": np.ceil}


class Stage(NamedTuple):
    """One tensor of a function, whose element at `axes` is the expression `value`."""

    tensor: Any
    shape: Tuple[int, ...]
    axes: Sequence[Any]
    value: Any


class Stages(NamedTuple):
    """A function as its tensors. They are TVM's own objects, and are told apart by their identity."""

    inputs: List[Tuple[Any, Argument]]
    stages: List[Stage]  # each after those that it reads
    outputs: List[Any]


class _Computes(Exception):
    """The expression is more than a choice among elements, or indexes them in a way that is not followed here."""


def origins_of(function: Stages) -> Optional[List[np.ndarray]]:
    """Returns the origin of each element of each output, or None unless all are elements of the inputs."""
    shapes = [each.shape for _, each in function.inputs] + [stage.shape for stage in function.stages]
    is_sized = all(0 < math.prod(shape) <= _MOST_ELEMENTS for shape in shapes)
    if not is_sized or len({each.dtype for _, each in function.inputs}) != 1:
        return None
    if not all(_only_chooses(stage.value) for stage in function.stages):
        return None
    known = [
        (tensor, (position << OFFSET_BITS) + np.arange(math.prod(each.shape)).reshape(each.shape))
        for position, (tensor, each) in enumerate(function.inputs)
    ]
    try:
        for stage in function.stages:
            places = list(zip(stage.axes, np.indices(stage.shape, sparse=True)))
            known.append((stage.tensor, np.broadcast_to(_origin(stage.value, places, known), stage.shape)))
        origins = [_look_up(tensor, known) for tensor in function.outputs]
    except _Computes:
        return None
    return None if any((each == _NO_INPUT).any() for each in origins) else origins


def _choice(expression: Any) -> Optional[Sequence[Any]]:
    """Returns the condition and the two values of an expression that chooses between them."""
    kind = type(expression).__name__
    if kind == "Select":
        return expression.condition, expression.true_value, expression.false_value
    return list(expression.args) if kind == "Call" and _called(expression) == "if_then_else" else None


def _called(call: Any) -> str:
    return str(getattr(call.op, "name", "")).rpartition(".")[2]


def _only_chooses(expression: Any) -> bool:
    choice = _choice(expression)
    if choice:
        return all(map(_only_chooses, choice[1:]))
    return _is_literal(expression) or loaded_tensor(expression) is not None


def _is_literal(expression: Any) -> bool:
    """A change of layout has a zero for the places beyond its tensor, even if there are none."""
    return type(expression).__name__ in ("FloatImm", "IntImm")


def _look_up(key: Any, pairs: Sequence[Tuple[Any, np.ndarray]]) -> np.ndarray:
    for known, values in pairs:
        if known.same_as(key):
            return values
    raise _Computes


def _origin(expression: Any, places: List[Tuple[Any, np.ndarray]], known: List[Tuple[Any, np.ndarray]]) -> Any:
    if choice := _choice(expression):
        condition, *values = choice
        return np.where(_number(condition, places), *(_origin(value, places, known) for value in values))
    if _is_literal(expression):
        return _NO_INPUT
    source = _look_up(loaded_tensor(expression), known)
    # An index may be out of range where another branch is chosen.
    indices = (np.clip(_number(index, places), 0, size - 1) for index, size in zip(expression.indices, source.shape))
    return source[tuple(indices)]


def _number(expression: Any, places: List[Tuple[Any, np.ndarray]]) -> Any:
    """Evaluates an index or a condition. A float keeps its precision, since a resize rounds it."""
    kind = type(expression).__name__
    if kind in _BINARY:
        return _BINARY[kind](_number(expression.a, places), _number(expression.b, places))
    if kind == "Div":  # which rounds an integer towards zero
        quotient = np.true_divide(_number(expression.a, places), _number(expression.b, places))
        return quotient if "float" in dtype_of(expression) else np.trunc(quotient).astype(np.int64)
    if kind == "IntImm":
        return int(expression.value)
    if kind == "FloatImm":
        return np.asarray(expression.value, dtype_of(expression))
    if kind == "Cast":
        dtype = dtype_of(expression)
        return np.asarray(_number(expression.value, places)).astype(dtype if "float" in dtype else np.int64)
    if choice := _choice(expression):
        return np.where(*(_number(each, places) for each in choice))
    if kind == "Call" and _called(expression) in _ROUNDINGS:
        return _ROUNDINGS[_called(expression)](_number(expression.args[0], places))
    return _look_up(expression, places)
