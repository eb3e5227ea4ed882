"""Translates a function's stages from TVM's expressions to a Formula, from which TKD writes GPU kernels."""

from __future__ import annotations

from typing import Any, List, Optional, Sequence

from tkd_agent.engines.common.dialect import dtype_of, loaded_tensor, substitute
from tkd_agent.engines.common.expressions import called, choice_of
from tkd_agent.engines.common.origins import Stages
from tkd_agent.gpu.formula import AXIS, LOAD, NUMBER, Expression, Formula, Tensor, Unwritable

_BINARY = {
    "Add": "+", "Sub": "-", "Mul": "*", "Div": "/", "Mod": "%", "FloorDiv": "floordiv", "FloorMod": "floormod",
    "Min": "min", "Max": "max", "LT": "<", "LE": "<=", "GT": ">", "GE": ">=", "EQ": "==", "NE": "!=", "And": "&&",
    "Or": "||", "BitwiseOr": "bitwise_or", "LShift": "shift_left",
}  # fmt: skip
COMBINERS = {"Add": "+", "Max": "max", "Min": "min"}


def formula_of(function: Optional[Stages]) -> Optional[Formula]:
    """Returns None unless the function has one result, which is its last stage."""
    if not function or not function.stages or len(function.outputs) != 1:
        return None
    if not function.outputs[0].same_as(function.stages[-1].tensor):
        return None
    known = [tensor for tensor, _ in function.inputs] + [stage.tensor for stage in function.stages]
    tensors = [Tensor("", argument.dtype, argument.shape) for _, argument in function.inputs]
    try:
        for stage in function.stages:
            element = _translated(stage.value, stage.axes, known[: len(tensors)])
            tensors.append(Tensor(stage.name, element.dtype, stage.shape, element, stage.reduction, stage.combiner))
    except Unwritable:
        return None
    return tuple(tensors)


def _translated(expression: Any, axes: Sequence[Any], tensors: List[Any]) -> Expression:
    kind, dtype = type(expression).__name__, dtype_of(expression)

    def applied(operator: str, operands: Sequence[Any], value: int = 0) -> Expression:
        return Expression(operator, dtype, tuple(_translated(operand, axes, tensors) for operand in operands), value)

    if kind in ("IntImm", "FloatImm"):
        return Expression(NUMBER, dtype, value=expression.value)
    if kind in ("Var", "SizeVar"):
        return Expression(AXIS, dtype, value=_position(expression, axes))
    if kind in _BINARY:
        return applied(_BINARY[kind], [expression.a, expression.b])
    if kind in ("Cast", "Not"):
        return applied("cast", [expression.value]) if kind == "Cast" else applied("!", [expression.a])
    if kind == "Let":
        return _translated(substitute(expression.body, {expression.var: expression.value}), axes, tensors)
    if (tensor := loaded_tensor(expression)) is not None:
        return applied(LOAD, expression.indices, _position(tensor, tensors))
    if choice := choice_of(expression):
        return applied("select", choice)
    if kind == "Call" and called(expression) == "call_pure_extern":
        name, *operands = expression.args
        return applied(str(name.value), operands)
    if kind == "Call" and expression.args:
        return applied(called(expression), expression.args)
    raise Unwritable(kind)


def _position(wanted: Any, among: Sequence[Any]) -> int:
    for position, each in enumerate(among):
        if each.same_as(wanted):
            return position
    raise Unwritable(f"{wanted} is not known here")
