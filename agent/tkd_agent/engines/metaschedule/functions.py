"""Looks into a function that no schedule has touched: it is a row of loop nests, each around one block."""

from __future__ import annotations

from typing import Any, List, Optional, Tuple

import tvm
from tvm import s_tir, tirx

from tkd_agent.engines.common.dialect import loaded_tensor
from tkd_agent.engines.common.formulas import COMBINERS
from tkd_agent.engines.common.origins import Stage, Stages
from tkd_agent.engines.protocol import Argument

_REDUCTION = 2  # an axis's type


def shape_of(buffer: Any) -> Tuple[int, ...]:
    return tuple(map(int, buffer.ty.shape))


def as_argument(buffer: Any, constant: bool = False) -> Argument:
    """Returns a buffer's type and shape."""
    return Argument(str(buffer.ty.dtype.dtype), shape_of(buffer), constant)


def as_module(function: Any) -> Any:
    """Wraps a function in a module, as a schedule takes it."""
    return tvm.IRModule({"main": function.with_attr({"global_symbol": "main", "tirx.noalias": True})})


def saved(function: Any) -> str:
    """Returns the text from which TVM loads the function again."""
    return str(tvm.ir.save_json(function))


def nests_of(function: Any) -> List[Any]:
    """Returns the function's loop nests, in order."""
    body = function.body.block.body
    return list(body.seq) if isinstance(body, tirx.SeqStmt) else [body]


def block_in(nest: Any) -> Any:
    """Returns the block inside a nest's loops."""
    while isinstance(nest, tirx.For):
        nest = nest.body
    return nest.block


def blocks_of(function: Any) -> List[Any]:
    """Returns each nest's block. A function of another form, such as one that calls a library, has none."""
    try:
        blocks = list(map(block_in, nests_of(function)))
    except AttributeError:
        return []
    return blocks if all(isinstance(block, s_tir.SBlock) and block.iter_vars for block in blocks) else []


def reductions_of(block: Any) -> int:
    """Counts the axes over which a block reduces."""
    return sum(axis.iter_type == _REDUCTION for axis in block.iter_vars)


def position_of(buffer: Any, buffers: Any) -> Optional[int]:
    """Finds a buffer among some by its identity, since `==` would build an expression."""
    return next((position for position, each in enumerate(buffers) if each.same_as(buffer)), None)


def stages_of(function: Any) -> Optional[Stages]:
    """Returns the expression of each buffer, if each nest writes the whole of one, an element at a time."""
    found = list(map(_stage, blocks_of(function)))
    stages = list(filter(None, found)) if all(found) else []
    written = [stage.tensor for stage in stages]
    inputs = [(each, as_argument(each)) for each in function.params if position_of(each, written) is None]
    return Stages(inputs, stages, list(function.params)[len(inputs) :]) if stages else None


def _stage(block: Any) -> Optional[Stage]:
    store, axes, rank = block.body, [axis.var for axis in block.iter_vars], len(block.iter_vars) - reductions_of(block)
    bounds = [bound for axis in block.iter_vars for bound in (axis.dom.min, axis.dom.extent)]
    if not isinstance(store, tirx.BufferStore) or not all(isinstance(bound, tirx.IntImm) for bound in bounds):
        return None
    extents, shape = tuple(map(int, bounds[1::2])), shape_of(store.buffer)
    is_whole = not any(map(int, bounds[::2])) and (extents[:rank] == shape or (extents[:rank], shape) == ((1,), ()))
    if not is_whole or not all(index.same_as(axis) for index, axis in zip(store.indices, axes)):
        return None
    stage = Stage(store.buffer, shape, axes[: len(shape)] + axes[rank:], store.value, str(block.name_hint))
    if rank == len(axes):
        return stage
    combiner = COMBINERS.get(type(store.value).__name__)
    so_far = loaded_tensor(store.value.a) if combiner else None
    if not combiner or so_far is None or not so_far.same_as(store.buffer):
        return None
    return stage._replace(value=store.value.b, reduction=extents[rank:], combiner=combiner)
