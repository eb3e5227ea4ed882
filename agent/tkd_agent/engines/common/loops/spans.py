"""Bounds the bytes that each iteration of a kernel's parallel loop touches."""

from __future__ import annotations

import math
from typing import Any, Dict, List, Optional, Tuple

import numpy as np

from tkd_agent.bands.footprint import Footprint, Spans, footprint_of
from tkd_agent.engines.common.dialect import tir
from tkd_agent.engines.common.expressions import Unknown, evaluate
from tkd_agent.engines.common.loops.accesses import Access, Accesses

_Bounds = Tuple[Any, Any]  # the least and the most

_MOST_POINTS = 1 << 21  # at which an access's conditions are tried


def kernel_footprint(kernel: Accesses) -> Optional[Footprint]:
    """Returns the footprint of a kernel that is one parallel loop, and whose last tensor is its only result."""
    result = len(kernel.tensors) - 1
    is_one_loop = len(kernel.parallel_loops) == 1 and all(a.loops and a.loops[0].is_parallel for a in kernel.accesses)
    if not is_one_loop or {access.tensor for access in kernel.accesses if access.is_store} - {None} != {result}:
        return None

    def spans(tensor: int) -> Optional[Spans]:
        elements, element_bytes = kernel.tensors[tensor]
        try:
            found = [_spans(access, elements) for access in kernel.accesses if access.tensor == tensor]
        except Unknown:
            return None
        firsts, ends = zip(*found) if found else ((), ())
        return (element_bytes * np.min(firsts, axis=0), element_bytes * np.max(ends, axis=0)) if found else None

    written = spans(result)
    return footprint_of(written, list(map(spans, range(result)))) if written else None


def _spans(access: Access, elements: int) -> Spans:
    """The loops that a condition depends on are tried one value at a time, so that padding counts as no read."""
    tested = [variable for condition in access.conditions for variable in tir.analysis.undefined_vars(condition)]
    tried = [loop for loop in access.loops if loop.is_parallel or any(map(loop.variable.same_as, tested))]
    shape = tuple(loop.extent for loop in tried)
    if math.prod(shape) > _MOST_POINTS:
        raise Unknown
    places = list(zip((loop.variable for loop in tried), np.indices(shape, sparse=True)))
    known: Dict[Any, _Bounds] = {loop.variable: (0, loop.extent - 1) for loop in access.loops}
    known.update((variable, (values, values)) for variable, values in places)
    happens = np.ones(shape, bool)
    for condition in access.conditions:
        happens &= evaluate(condition, places)
    least, most = _bounds(access.index, known)
    firsts = np.where(happens, np.maximum(least, 0), elements).reshape(shape[0], -1).min(axis=1)
    return firsts, np.where(happens, np.minimum(most + 1, elements), 0).reshape(shape[0], -1).max(axis=1)


def _bounds(index: Any, known: Dict[Any, _Bounds]) -> _Bounds:
    kind = type(index).__name__
    if kind == "IntImm":
        return int(index), int(index)
    if kind == "Var" and index in known:
        return known[index]
    if kind == "Cast":
        return _bounds(index.value, known)
    if kind not in ("Add", "Sub", "Mul", "Min", "Max", "FloorDiv", "FloorMod"):
        raise Unknown
    (a, b), (c, d) = _bounds(index.a, known), _bounds(index.b, known)
    if kind == "Add":
        return a + c, b + d
    if kind == "Sub":
        return a - d, b - c
    if kind in ("Min", "Max"):
        choose = np.minimum if kind == "Min" else np.maximum
        return choose(a, c), choose(b, d)
    if not isinstance(index.b, tir.IntImm):
        raise Unknown
    if kind == "Mul":
        ends: List[Any] = [a * c, b * c]
        return ends[c < 0], ends[c >= 0]
    if c <= 0:
        raise Unknown
    if kind == "FloorDiv":
        return a // c, b // c
    wraps = a // c != b // c
    return np.where(wraps, 0, a % c), np.where(wraps, c - 1, b % c)
