"""Relay's pass for the constants that NumPy can fold."""

from __future__ import annotations

from typing import Any, List, Optional

import numpy as np
import tvm
from tvm import relay

from tkd_agent.engines.ansor.graph.rewriting import operator_name, rewrite_calls
from tkd_agent.engines.common.folding import FOLDED, TRANSPOSE, folded


def _fold(call: Any, arguments: List[Any]) -> Optional[Any]:
    if not arguments or not all(isinstance(argument, relay.Constant) for argument in arguments):
        return None
    name, axes = operator_name(call), None
    if name == TRANSPOSE:
        axes = [int(axis) for axis in call.attrs.axes or ()]
    elif name == "layout_transform":
        source, target = str(call.attrs.src_layout), str(call.attrs.dst_layout)
        if source.isalpha() and sorted(source) == sorted(target):
            name, axes = TRANSPOSE, [source.index(axis) for axis in target]
    if name not in FOLDED:
        return None
    values, kind = [argument.data.numpy() for argument in arguments], call.checked_type
    value = folded(name, values, kind.dtype, kind.concrete_shape, axes)
    return None if value is None else relay.Constant(tvm.nd.array(np.asarray(value, order="C")))


@tvm.transform.module_pass(opt_level=0, required=["InferType"])
def fold_constants(module: Any, context: Any) -> Any:
    main = module["main"]
    module = tvm.IRModule.from_expr(relay.Function(main.params, rewrite_calls(main.body, _fold)))
    return relay.transform.InferType()(relay.transform.FoldConstant()(relay.transform.InferType()(module)))
