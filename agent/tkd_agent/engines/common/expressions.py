"""Evaluates TVM's indices and conditions in NumPy, at many places at once."""

from __future__ import annotations

import operator
from typing import Any, Callable, Dict, List, Optional, Sequence, Tuple

import numpy as np

from tkd_agent.engines.common.dialect import dtype_of

_BINARY: Dict[str, Callable[[Any, Any], Any]] = {
    "Add": operator.add, "Sub": operator.sub, "Mul": operator.mul, "FloorDiv": operator.floordiv,
    "FloorMod": operator.mod, "Min": np.minimum, "Max": np.maximum, "LT": operator.lt, "LE": operator.le,
    "GT": operator.gt, "GE": operator.ge, "EQ": operator.eq, "NE": operator.ne, "And": np.logical_and,
    "Or": np.logical_or,
}  # fmt: skip
_UNARY: Dict[str, Callable[[Any], Any]] = {"floor": np.floor, "ceil": np.ceil, "likely": np.asarray}


class Unknown(Exception):
    """The expression depends on data, or has a form that is not followed here."""


def choice_of(expression: Any) -> Optional[Sequence[Any]]:
    """Returns the condition and the two values of an expression that chooses between them."""
    kind = type(expression).__name__
    if kind == "Select":
        return expression.condition, expression.true_value, expression.false_value
    return list(expression.args) if kind == "Call" and called(expression) == "if_then_else" else None


def called(call: Any) -> str:
    """Returns the name of the intrinsic that is called, without its dialect's prefix."""
    return str(getattr(call.op, "name", "")).rpartition(".")[2]


def look_up(key: Any, pairs: Sequence[Tuple[Any, np.ndarray]]) -> np.ndarray:
    """Finds the values of one of TVM's objects by its identity."""
    for known, values in pairs:
        if known.same_as(key):
            return values
    raise Unknown


def evaluate(expression: Any, places: List[Tuple[Any, np.ndarray]]) -> Any:
    """Evaluates an index or a condition. A float keeps its precision, since a resize rounds it."""
    kind = type(expression).__name__
    if kind == "Var":
        return look_up(expression, places)
    if kind in _BINARY:
        return _BINARY[kind](evaluate(expression.a, places), evaluate(expression.b, places))
    if kind == "Div":  # which rounds an integer towards zero
        quotient = np.true_divide(evaluate(expression.a, places), evaluate(expression.b, places))
        return quotient if "float" in dtype_of(expression) else np.trunc(quotient).astype(np.int64)
    if kind == "IntImm":
        return int(expression.value)
    if kind == "FloatImm":
        return np.asarray(expression.value, dtype_of(expression))
    if kind == "Cast":
        dtype = dtype_of(expression)
        return np.asarray(evaluate(expression.value, places)).astype(dtype if "float" in dtype else np.int64)
    if choice := choice_of(expression):
        return np.where(*(evaluate(each, places) for each in choice))
    if kind == "Call" and called(expression) in _UNARY:
        return _UNARY[called(expression)](evaluate(expression.args[0], places))
    return look_up(expression, places)
