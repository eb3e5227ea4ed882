"""A dense layer whose weights Ansor can pack.

TVM 0.19 names the axes of its own `i0` and `i1`. Ansor writes a packed layout as extents and axis names in one
string, reads those digits back as extents, and fails to build every candidate.
"""

from __future__ import annotations

from typing import Any, List, Optional

import tvm
from tvm import relay, te
from tvm.relay.op.strategy import generic

from tkd_agent.engines.common.constants import as_array


def _compute(attributes: Any, inputs: List[Any], out_type: Any) -> List[Any]:
    data, weight = inputs[0], generic.copy_if_identical(*inputs)
    k = te.reduce_axis((0, data.shape[1]), name="k")
    product = te.compute(
        out_type.shape,
        lambda i, j: te.sum(data[i, k].astype(out_type.dtype) * weight[j, k].astype(out_type.dtype), axis=k),
        name="T_dense",
        tag="dense",
        attrs={"layout_free_placeholders": [weight]},
    )
    return [product]


def _strategy(attributes: Any, inputs: List[Any], out_type: Any, target: Any) -> Any:
    strategy = relay.op.OpStrategy()
    strategy.add_implementation(_compute, generic.naive_schedule, name="dense.tkd")
    return strategy


def by_columns(call: Any, arguments: List[Any]) -> Optional[Any]:
    """A GPU packs no weights, so a constant matrix is turned until neighbouring threads read neighbouring elements."""
    data, weights = arguments
    if not isinstance(weights, relay.Constant) or len(call.checked_type.shape) != 2:
        return None
    product = relay.nn.matmul(data, relay.const(as_array(weights.data).T.copy()), out_dtype=call.attrs.out_dtype)
    return relay.Call(product.op, product.args, product.attrs, span=call.span)


def register() -> None:
    """Tasks come from the strategies that know no target. Those of CPUs stay as they are."""
    tvm.target.get_native_generic_func("dense_strategy").set_default(_strategy, allow_override=True)
