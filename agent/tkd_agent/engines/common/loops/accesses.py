"""Lists where a lowered function reads and writes its tensors, each time with the loops and the conditions around."""

from __future__ import annotations

import math
from typing import Any, List, NamedTuple, Optional, Tuple

import numpy as np

from tkd_agent.engines.common.dialect import HAS_RELAY, tir
from tkd_agent.engines.common.expressions import called, choice_of

_LEAVES = "Var", "SizeVar", "IntImm", "FloatImm"
_DECLARATIONS = "AttrStmt", "Allocate", "AllocBuffer", "DeclBuffer"
_ESCAPES = "address_of", "call_extern", "call_pure_extern", "tvm_access_ptr", "tvm_call_packed"


class Unreadable(Exception):
    """The function has more than counted loops, branches and stores, so it may touch memory that is not seen here."""


class Loop(NamedTuple):
    """A loop from 0."""

    variable: Any
    extent: int
    is_parallel: bool


class Access(NamedTuple):
    """One load or store."""

    tensor: Optional[int]  # its position among the function's; None for a temporary one
    buffer: Any
    index: Any
    is_store: bool
    loops: Tuple[Loop, ...]  # outermost first
    conditions: Tuple[Any, ...]  # some of those that hold whenever it happens


class Accesses(NamedTuple):
    """All that a function touches."""

    accesses: List[Access]
    tensors: List[Tuple[int, int]]  # the elements of each, and the bytes of one
    parallel_loops: List[int]  # their extents, in the order in which they run


def read_accesses(function: Any) -> Accesses:
    """Reads a function whose buffers have one axis. It raises Unreadable for one that it cannot vouch for."""
    reader = _Reader(function)
    reader.statement(function.body, (), ())
    return reader.found


class _Reader:
    def __init__(self, function: Any) -> None:
        tensors = [function.buffer_map[each] for each in function.params] if HAS_RELAY else list(function.params)
        self._positions = {(each.data if HAS_RELAY else each): position for position, each in enumerate(tensors)}
        types = [(each.shape, each.dtype) if HAS_RELAY else (each.ty.shape, each.ty.dtype.dtype) for each in tensors]
        self.found = Accesses([], [(math.prod(map(int, s)), np.dtype(str(t)).itemsize) for s, t in types], [])

    def statement(self, node: Any, loops: Tuple[Loop, ...], conditions: Tuple[Any, ...]) -> None:
        kind = type(node).__name__
        if kind == "For":
            self.statement(node.body, (*loops, self._loop(node, loops, conditions)), conditions)
        elif kind == "SeqStmt":
            for each in node.seq:
                self.statement(each, loops, conditions)
        elif kind == "BufferStore":
            self._expression(node.value, loops, conditions)
            self._access(node.buffer, node.indices, True, loops, conditions)
        elif kind == "IfThenElse" and node.else_case is None:
            self._expression(node.condition, loops, conditions)
            self.statement(node.then_case, loops, (*conditions, node.condition))
        elif kind == "DeclBuffer" and not HAS_RELAY:  # a flat view of another buffer
            if (position := self._positions.get(node.data.args[0])) is not None:
                self._positions[node.buffer] = position
        elif kind == "Evaluate":  # such as the zero that is left of a block that packed weights
            if not isinstance(node.value, tir.IntImm):
                raise Unreadable
        elif kind not in _DECLARATIONS:
            raise Unreadable
        elif kind != "AllocBuffer":
            self.statement(node.body, loops, conditions)

    def _loop(self, node: Any, outer: Tuple[Loop, ...], conditions: Tuple[Any, ...]) -> Loop:
        if not isinstance(node.extent, tir.IntImm) or not isinstance(node.min, tir.IntImm) or int(node.min):
            raise Unreadable
        loop = Loop(node.loop_var, int(node.extent), node.kind == tir.ForKind.PARALLEL)
        if loop.is_parallel:
            if outer or conditions:
                raise Unreadable
            self.found.parallel_loops.append(loop.extent)
        return loop

    def _expression(self, node: Any, loops: Tuple[Loop, ...], conditions: Tuple[Any, ...]) -> None:
        kind = type(node).__name__
        if kind in _LEAVES:
            return
        if kind in ("BufferLoad", "TensorLoad"):
            self._access(node.buffer if HAS_RELAY else node.source, node.indices, False, loops, conditions)
            return
        if choice := choice_of(node):
            condition, chosen, other = choice
            # A Select loads both of its values.
            self._expression(chosen, loops, (*conditions, condition) if kind == "Call" else conditions)
            operands = [condition, other]
        elif kind == "Call" and called(node) not in _ESCAPES:
            operands = list(node.args)
        elif kind in ("Cast", "Not"):
            operands = [node.value if kind == "Cast" else node.a]
        elif hasattr(node, "b"):
            operands = [node.a, node.b]
        else:
            raise Unreadable
        for operand in operands:
            self._expression(operand, loops, conditions)

    def _access(
        self, buffer: Any, indices: Any, is_store: bool, loops: Tuple[Loop, ...], conditions: Tuple[Any, ...]
    ) -> None:
        if len(indices) != 1:
            raise Unreadable
        tensor = self._positions.get(buffer.data if HAS_RELAY else buffer)
        self.found.accesses.append(Access(tensor, buffer, indices[0], is_store, loops, conditions))
        self._expression(indices[0], loops, conditions)
