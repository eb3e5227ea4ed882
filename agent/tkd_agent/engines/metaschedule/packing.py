"""A schedule packs its weights in a block of its own. TKD takes that block out, and packs them as it links."""

from __future__ import annotations

import math
import operator
from typing import Any, Dict, Tuple

import numpy as np
from tvm import tirx
from tvm.s_tir.transform import RemoveWeightLayoutRewriteBlock

from tkd_agent.engines.metaschedule.functions import block_in, nests_of, position_of, shape_of
from tkd_agent.graph.packing import Layout
from tkd_agent.search.spaces.nests import divisors

PACKING = "meta_schedule.layout_rewrite_preproc"
_OPERATORS = {
    tirx.Add: operator.add, tirx.Sub: operator.sub, tirx.Mul: operator.mul,
    tirx.FloorDiv: operator.floordiv, tirx.FloorMod: operator.mod,
}  # fmt: skip


def split_packing(module: Any) -> Tuple[Any, Dict[int, Any]]:
    """Returns the function that takes its weights packed, and the blocks that pack them, by the weights' positions."""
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


def layout_of(block: Any) -> Layout:
    """Reads the layout that a packing block writes.

    Each packed index is one digit of a weight's offset, so its stride is the first offset at which it is not zero.
    """
    variables, extents = [axis.var for axis in block.iter_vars], [int(axis.dom.extent) for axis in block.iter_vars]
    offsets = np.array(divisors(math.prod(extents))[:-1], int)
    places = np.unravel_index(offsets, extents)

    def value(index: Any) -> Any:
        if type(index) in _OPERATORS:
            return _OPERATORS[type(index)](value(index.a), value(index.b))
        if isinstance(index, tirx.Cast):
            return value(index.value)
        return int(index) if isinstance(index, tirx.IntImm) else places[position_of(index, variables) or 0]

    moved = (offsets[np.broadcast_to(value(index), offsets.shape) != 0] for index in block.body.indices)
    return Layout(shape_of(block.body.buffer), tuple(int(next(iter(some), 0)) for some in moved))
