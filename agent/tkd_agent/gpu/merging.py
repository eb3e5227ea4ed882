"""Merges neighbouring functions that have fixed kernels, so that a GPU makes one launch for them.

An engine's fusion stops at every reduction, so it leaves a layer normalisation as four or five functions.
"""

from __future__ import annotations

import hashlib
import math
from collections import defaultdict
from typing import Dict, List, NamedTuple, Optional, Sequence, Set

from tkd_agent.gpu.formula import LOAD, Expression, Formula, Tensor, encode_formula
from tkd_agent.gpu.kernels import fixed_source
from tkd_agent.gpu.rows import needs_team, runs_along_memory
from tkd_agent.graph.algorithms import Product, Recipe
from tkd_agent.graph.fused import Function, Graph, TaskDefinition
from tkd_core.hardware.device import Device

_MOST_INPUTS, _MOST_MEMBERS = 12, 8


class MergedFunction:
    """The Function protocol on a formula alone. Only TKD's own writer can compile it."""

    is_reshape = False

    def __init__(self, formula: Formula, name: str) -> None:
        self._formula, self.name = formula, name
        self.key = hashlib.sha256(self.saved().encode()).hexdigest()[:16]

    def saved(self) -> str:
        return encode_formula(self._formula)

    def task(self, constants: Sequence[bool]) -> Optional[TaskDefinition]:
        return None

    def formula(self) -> Optional[Formula]:
        return self._formula

    def product(self) -> Optional[Product]:
        return None

    def rewrite(self, recipe: Recipe) -> Graph[Function]:
        raise NotImplementedError("it has no product, and so no recipe")


class _Group(NamedTuple):
    """Some calls as one formula, whose inputs are those tensors of the graph."""

    formula: Formula
    inputs: List[int]


def merge_functions(graph: Graph[Function], device: Device) -> None:
    """Each call, from the last to the first, takes in those before it whose results nothing else reads."""
    formulas = _fixed_formulas(graph, device)
    readers: Dict[int, Set[int]] = defaultdict(set, {tensor: {-1} for tensor in graph.outputs})
    for number, (_, inputs, _) in enumerate(graph.calls):
        for tensor in inputs:
            readers[tensor].add(number)
    makers = {outputs[0]: number for number, (_, _, outputs) in enumerate(graph.calls) if number in formulas}
    absorbed: Set[int] = set()
    for last in sorted(formulas, reverse=True):
        function, inputs, outputs = graph.calls[last]
        if last in absorbed or function.is_reshape:
            continue
        group, members = _Group(formulas[last], inputs), [last]
        tried: Set[int] = set()
        while len(members) < _MOST_MEMBERS:
            free = (each for each in group.inputs if each in makers and readers[each] <= {*members})
            untried = [each for each in free if each not in tried]
            if not untried:
                break
            tensor = max(untried, key=makers.__getitem__)
            maker = makers[tensor]
            larger = _with_maker(group, tensor, _Group(formulas[maker], graph.calls[maker][1]), device)
            group, members = (larger, [maker, *members]) if larger else (group, members)
            tried.add(tensor)
        launched = [graph.calls[member][0].name for member in members if not graph.calls[member][0].is_reshape]
        if len(launched) > 1:
            anchors = (graph.anchors.get(graph.calls[member][2][0], ()) for member in sorted(members))
            graph.anchors[outputs[0]] = tuple(name for names in anchors for name in names)
            graph.calls[last] = MergedFunction(group.formula, "_".join(launched)), group.inputs, outputs
            absorbed.update(members[:-1])
    graph.calls = [call for number, call in enumerate(graph.calls) if number not in absorbed]


def _fixed_formulas(graph: Graph[Function], device: Device) -> Dict[int, Formula]:
    """Returns the formula of each call that has a fixed kernel, by its position."""
    known: Dict[str, Optional[Formula]] = {}
    for function, _, _ in graph.calls:
        if function.key not in known:
            formula = function.formula()
            known[function.key] = formula if fixed_source(formula, device) else None
    return {n: found for n, (function, _, _) in enumerate(graph.calls) if (found := known[function.key])}


def _with_maker(group: _Group, tensor: int, maker: _Group, device: Device) -> Optional[_Group]:
    """Returns the group with the maker of one input inlined, unless that would repeat much work or idle threads."""
    inputs = [each for each in dict.fromkeys([*maker.inputs, *group.inputs]) if each != tensor]
    given = {**dict(zip(group.inputs, group.formula)), **dict(zip(maker.inputs, maker.formula))}
    places = {each: place for place, each in enumerate(inputs)}
    first = _moved(maker, places, len(inputs))
    places[tensor] = len(inputs) + len(first) - 1
    formula = (*(given[each] for each in inputs), *first, *_moved(group, places, len(inputs) + len(first)))

    reductions = [each for each in formula if each.reduction]
    if reductions:
        is_worth_it = all(runs_along_memory(each) and needs_team(each, formula) for each in reductions)
    else:
        is_worth_it = math.prod(maker.formula[-1].shape) >= math.prod(formula[-1].shape)
    can_merge = is_worth_it and len(inputs) <= _MOST_INPUTS and fixed_source(formula, device)
    return _Group(formula, inputs) if can_merge else None


def _moved(group: _Group, places: Dict[int, int], start: int) -> List[Tensor]:
    """Returns a group's computed tensors, for a formula that has them from `start` on, and its inputs at `places`."""
    count = len(group.inputs)

    def renumbered(expression: Expression) -> Expression:
        value = expression.value
        if expression.operator == LOAD:
            value = places[group.inputs[int(value)]] if value < count else start + value - count
        return Expression(expression.operator, expression.dtype, tuple(map(renumbered, expression.operands)), value)

    return [each._replace(element=renumbered(each.element)) for each in group.formula[count:] if each.element]
