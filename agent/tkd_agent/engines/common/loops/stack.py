"""Keeps a tile's sums on the stack.

TVM takes all but the smallest temporary tensors from the runtime. LLVM must then assume that a prefetch reads the
sums, and stores them at every step, which halves a kernel's speed.
"""

from __future__ import annotations

import math
from typing import Any

import tvm

from tkd_agent.engines.common.dialect import HAS_RELAY, map_nodes, tir

_MOST_ELEMENTS = 1 << 13
_ON_THE_STACK = {"disable_lower_builtin": tir.IntImm("bool", 1)}


def _noted(node: Any) -> Any:
    shape, dtype = (node.extents, node.dtype) if HAS_RELAY else (node.buffer.ty.shape, node.buffer.ty.dtype.dtype)
    if math.prod(getattr(extent, "value", math.inf) for extent in shape) * tvm.DataType(dtype).lanes > _MOST_ELEMENTS:
        return node
    notes = {**node.annotations, **_ON_THE_STACK}
    if HAS_RELAY:
        return tir.Allocate(node.buffer_var, dtype, shape, node.condition, node.body, notes)
    return tir.AllocBuffer(node.buffer, annotations=notes)


@tir.transform.prim_func_pass(opt_level=0)
def sums_on_the_stack(function: Any, module: Any, context: Any) -> Any:
    """It must follow TVM's pass that merges temporary tensors, which drops their notes."""
    return function.with_body(map_nodes(function.body, tir.Allocate if HAS_RELAY else tir.AllocBuffer, _noted))
