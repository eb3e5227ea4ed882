"""Reads a GPU function's launches from the host code that TVM would have run: their sizes, and their arguments."""

from __future__ import annotations

import math
from typing import Any, Dict, List, Optional, Tuple

import numpy as np
import tvm

from tkd_agent.engines.common.dialect import HAS_RELAY, Analyzer, dtype_of, tir
from tkd_agent.engines.protocol import NeedsTvm
from tkd_agent.graph.executable import Launch, Operand


def with_explicit_launches(module: Any) -> Any:
    """Today's TVM has already put each kernel's sizes in its call. TVM 0.19 does that later, for host functions."""
    if not HAS_RELAY:
        return module
    for name, function in module.functions_items():
        if host := function.attrs["target"].host:
            module[name] = function.with_attr("target", host)
    return tir.transform.LowerDeviceKernelLaunch()(module)


def read_launches(module: Any, name: str) -> Tuple[Tuple[Launch, ...], Tuple[int, ...]]:
    """Returns the launches of the function `name`, and the bytes of each temporary tensor between them.

    `module` is split into host and device functions, with explicit launches and plain arguments.
    """
    function = module[name]
    buffers = [function.buffer_map[each] if HAS_RELAY else each.ty for each in function.params]
    tensors = [buffer.data for buffer in buffers] if HAS_RELAY else list(function.params)
    host = _Host(
        module, tensors, [each.elem_offset for each in buffers if not isinstance(each.elem_offset, tir.IntImm)]
    )
    host.run(function.body)
    return tuple(host.launches), tuple(host.temporaries)


class _Host:
    """Every size is fixed, so its loops and branches, such as a sort's, can be followed here."""

    def __init__(self, module: Any, tensors: List[Any], offsets: List[Any]) -> None:
        self._module, self._arguments = module, len(tensors)
        self._tensors: List[Tuple[Any, int]] = [(tensor, position) for position, tensor in enumerate(tensors)]
        self._numbers: Dict[Any, int] = dict.fromkeys(offsets, 0)
        self.launches: List[Launch] = []
        self.temporaries: List[int] = []

    def run(self, statement: Any) -> None:
        kind = type(statement).__name__
        if kind == "SeqStmt":
            for each in statement.seq:
                self.run(each)
        elif kind == "For":
            first = self._number(statement.min)
            for value in range(first, first + self._number(statement.extent)):
                self._numbers[statement.loop_var] = value
                self.run(statement.body)
        elif kind == "IfThenElse":
            branch = statement.then_case if self._number(statement.condition) else statement.else_case
            if branch is not None:
                self.run(branch)
        elif kind == "Evaluate":
            if not isinstance(statement.value, tir.IntImm):
                self._launch(statement.value)
        else:
            self._declare(kind, statement)
            if hasattr(statement, "body"):
                self.run(statement.body)

    def _declare(self, kind: str, statement: Any) -> None:
        if kind == "Allocate":
            self._allocate(statement.buffer_var, statement.extents, str(statement.dtype))
        elif kind == "AllocBuffer" and statement.buffer.ty.storage_scope == "global":
            self._allocate(statement.buffer, statement.buffer.ty.shape, str(statement.buffer.ty.dtype.dtype))
        elif kind == "DeclBuffer" and not HAS_RELAY:
            self._alias(statement.buffer, statement.data)
        elif kind in ("LetStmt", "Bind", "Let"):
            if not self._alias(statement.var, statement.value):
                self._numbers[statement.var] = self._number(statement.value)
        elif kind not in ("AttrStmt", "AssertStmt", "DeclBuffer"):
            raise NeedsTvm(f"a GPU kernel needs host code ({kind})")

    def _allocate(self, variable: Any, extents: Any, dtype: str) -> None:
        scalar, _, lanes = dtype.partition("x")
        self._tensors.append((variable, self._arguments + len(self.temporaries)))
        self.temporaries.append(math.prod(map(self._number, extents)) * np.dtype(scalar).itemsize * int(lanes or 1))

    def _alias(self, variable: Any, value: Any) -> bool:
        position = self._tensor(value)
        if position is not None:
            self._tensors.append((variable, position))
        return position is not None

    def _tensor(self, value: Any) -> Optional[int]:
        if getattr(getattr(value, "op", None), "name", "") == "tirx.buffer_data":
            value = value.args[0]
        return next((position for known, position in reversed(self._tensors) if known.same_as(value)), None)

    def _number(self, expression: Any) -> int:
        if not isinstance(expression, tir.IntImm):
            analyzer = Analyzer()
            for variable, value in self._numbers.items():
                analyzer.bind(variable, tir.const(value, dtype_of(variable)))
            expression = analyzer.simplify(expression)
        if not isinstance(expression, tir.IntImm):
            raise NeedsTvm(f"a GPU kernel's launch depends on {expression}")
        return int(expression.value)

    def _operand(self, value: Any) -> Operand:
        position = self._tensor(value)
        if position is not None:
            return Operand(position)
        return Operand(None, self._number(value), tvm.DataType(dtype_of(value)).bits // 8)

    def _launch(self, call: Any) -> None:
        name = str(getattr(call.args[0], "value", "")) if call.args else ""
        if name not in [each.name_hint for each in self._module.get_global_vars()]:
            raise NeedsTvm(f"a kernel calls TVM's {name or call.op}")
        kernel = self._module[name]
        values, sizes = list(call.args)[1 : 1 + len(kernel.params)], list(call.args)[1 + len(kernel.params) :]
        axes = kernel.attrs["tir.kernel_launch_params"] if HAS_RELAY else call.attrs.launch_params
        extents = dict(zip(map(str, axes), map(self._number, sizes)))
        grid, block = (tuple(extents.pop(f"{of}Idx.{axis}", 1) for axis in "xyz") for of in ("block", "thread"))
        if extents:
            raise NeedsTvm(f"a GPU kernel is launched with {min(extents)}")
        if math.prod(grid + block):
            self.launches.append(Launch(name, grid, block, tuple(map(self._operand, values))))
