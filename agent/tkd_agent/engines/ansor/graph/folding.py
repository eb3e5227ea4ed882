"""Folds the usual operators on constants in NumPy. Relay would compile a kernel for each."""

from __future__ import annotations

from typing import Any, Callable, Dict, List, Optional

import numpy as np
import tvm
from tvm import relay

from tkd_agent.engines.ansor.graph.rewriting import operator_name, rewrite_calls

_ARITHMETIC: Dict[str, Callable[..., np.ndarray]] = {
    "add": np.add, "subtract": np.subtract, "multiply": np.multiply, "divide": np.divide,
    "negative": np.negative, "sqrt": np.sqrt, "rsqrt": lambda x: 1 / np.sqrt(x),
}  # fmt: skip


def _value(call: Any, values: List[np.ndarray]) -> Optional[np.ndarray]:
    name, attributes = operator_name(call), call.attrs
    if name in _ARITHMETIC and values[0].dtype.kind == "f":
        with np.errstate(all="ignore"):
            return _ARITHMETIC[name](*values)
    if name in ("reshape", "expand_dims", "squeeze"):
        return values[0].reshape(call.checked_type.concrete_shape)
    if name == "cast" and values[0].dtype.kind == "f" and call.checked_type.dtype in ("float16", "float32"):
        with np.errstate(all="ignore"):
            return values[0].astype(call.checked_type.dtype)
    if name == "transpose":
        return values[0].transpose([int(axis) for axis in attributes.axes] if attributes.axes else None)
    if name == "layout_transform" and sorted(attributes.src_layout) == sorted(attributes.dst_layout):
        source, target = str(attributes.src_layout), str(attributes.dst_layout)
        return values[0].transpose([source.index(axis) for axis in target]) if source.isalpha() else None
    return None


def _fold(call: Any, arguments: List[Any]) -> Optional[Any]:
    if not arguments or not all(isinstance(argument, relay.Constant) for argument in arguments):
        return None
    value = _value(call, [argument.data.numpy() for argument in arguments])
    return None if value is None else relay.Constant(tvm.nd.array(np.array(value, call.checked_type.dtype, order="C")))


@tvm.transform.module_pass(opt_level=0, required=["InferType"])
def fold_constants(module: Any, context: Any) -> Any:
    main = module["main"]
    module = tvm.IRModule.from_expr(relay.Function(main.params, rewrite_calls(main.body, _fold)))
    return relay.transform.InferType()(relay.transform.FoldConstant()(relay.transform.InferType()(module)))
