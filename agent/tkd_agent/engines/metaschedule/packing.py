"""A schedule packs its weights in a block of its own. TKD takes that block out, and runs it once, in NumPy."""

from __future__ import annotations

import operator
from typing import Any, Dict, List, Tuple

import numpy as np
from tvm import tirx
from tvm.s_tir.transform import RemoveWeightLayoutRewriteBlock

from tkd_agent.engines.metaschedule.functions import block_in, nests_of, position_of, shape_of

PACKING = "meta_schedule.layout_rewrite_preproc"
_OPERATORS = {
    tirx.Add: operator.add, tirx.Sub: operator.sub, tirx.Mul: operator.mul,
    tirx.FloorDiv: operator.floordiv, tirx.FloorMod: operator.mod,
}  # fmt: skip


def split_packing(module: Any) -> Tuple[Any, Dict[int, Any]]:
    """The function that takes its weights packed, and the blocks that pack them, by the weights' positions."""
    function, blocks = module["main"], {}
    if "layout_free_buffers" not in function.attrs:
        return function, {}
    for nest in nests_of(function):
        try:
            block = block_in(nest)
        except AttributeError:  # it is no plain nest
            continue
        if (
            PACKING in block.annotations
            and (position := position_of(block.reads[0].source, function.params)) is not None
        ):
            blocks[position] = block
    function = RemoveWeightLayoutRewriteBlock(skip_tensor_rewrite=True)(module)["main"]
    return function.with_body(function.body), blocks  # the pass leaves its type with the old shapes


def pack(weights: np.ndarray, block: Any) -> np.ndarray:
    variables = [axis.var for axis in block.iter_vars]
    places: List[np.ndarray] = list(np.indices([int(axis.dom.extent) for axis in block.iter_vars], sparse=True))

    def value(index: Any) -> Any:
        if type(index) in _OPERATORS:
            return _OPERATORS[type(index)](value(index.a), value(index.b))
        if isinstance(index, tirx.Cast):
            return value(index.value)
        return int(index) if isinstance(index, tirx.IntImm) else places[position_of(index, variables) or 0]

    shape = shape_of(block.body.buffer)
    offsets = sum(value(index) * int(np.prod(shape[n + 1 :])) for n, index in enumerate(block.body.indices))
    packed = np.zeros(shape, weights.dtype)
    packed.reshape(-1)[np.broadcast_to(offsets, weights.shape)] = weights
    return packed
