"""Says where each element of a function's result comes from, if the function only moves elements.

It evaluates the function's own expressions in NumPy, with each input element's origin in the place of its value.
"""

from __future__ import annotations

import math
from typing import Any, List, NamedTuple, Optional, Sequence, Tuple

import numpy as np

from tkd_agent.copies.pattern import OFFSET_BITS
from tkd_agent.engines.common.dialect import loaded_tensor
from tkd_agent.engines.common.expressions import Unknown, choice_of, evaluate, look_up
from tkd_agent.graph.executable import Argument

_MOST_ELEMENTS = 1 << 23  # in a tensor; each takes 8 bytes here, several times over
_NO_INPUT = -1  # the origin of a literal


class Stage(NamedTuple):
    """One tensor of a function, whose element at `axes` is the expression `value`.

    A reduction combines that value over its last few `axes`, whose extents are `reduction`.
    """

    tensor: Any
    shape: Tuple[int, ...]
    axes: Sequence[Any]
    value: Any
    name: str
    reduction: Tuple[int, ...] = ()
    combiner: str = "+"


class Stages(NamedTuple):
    """A function as its tensors. They are TVM's own objects, and are told apart by their identity."""

    inputs: List[Tuple[Any, Argument]]
    stages: List[Stage]  # each after those that it reads
    outputs: List[Any]


def origins_of(function: Stages) -> Optional[List[np.ndarray]]:
    """Returns the origin of each element of each output, or None unless all are elements of the inputs."""
    shapes = [each.shape for _, each in function.inputs] + [stage.shape for stage in function.stages]
    is_sized = all(0 < math.prod(shape) <= _MOST_ELEMENTS for shape in shapes)
    if not is_sized or len({each.dtype for _, each in function.inputs}) != 1:
        return None
    if not all(_only_chooses(stage.value) and not stage.reduction for stage in function.stages):
        return None
    known = [
        (tensor, (position << OFFSET_BITS) + np.arange(math.prod(each.shape)).reshape(each.shape))
        for position, (tensor, each) in enumerate(function.inputs)
    ]
    try:
        for stage in function.stages:
            places = list(zip(stage.axes, np.indices(stage.shape, sparse=True)))
            known.append((stage.tensor, np.broadcast_to(_origin(stage.value, places, known), stage.shape)))
        origins = [look_up(tensor, known) for tensor in function.outputs]
    except Unknown:
        return None
    return None if any((each == _NO_INPUT).any() for each in origins) else origins


def _only_chooses(expression: Any) -> bool:
    choice = choice_of(expression)
    if choice:
        return all(map(_only_chooses, choice[1:]))
    return _is_literal(expression) or loaded_tensor(expression) is not None


def _is_literal(expression: Any) -> bool:
    """A change of layout has a zero for the places beyond its tensor, even if there are none."""
    return type(expression).__name__ in ("FloatImm", "IntImm")


def _origin(expression: Any, places: List[Tuple[Any, np.ndarray]], known: List[Tuple[Any, np.ndarray]]) -> Any:
    if choice := choice_of(expression):
        condition, *values = choice
        return np.where(evaluate(condition, places), *(_origin(value, places, known) for value in values))
    if _is_literal(expression):
        return _NO_INPUT
    source = look_up(loaded_tensor(expression), known)
    # An index may be out of range where another branch is chosen.
    indices = (np.clip(evaluate(index, places), 0, size - 1) for index, size in zip(expression.indices, source.shape))
    return source[tuple(indices)]
