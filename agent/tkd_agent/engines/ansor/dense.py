"""A dense layer whose weights Ansor can pack.

TVM 0.19 names the axes of its own `i0` and `i1`. Ansor writes a packed layout as extents and axis names in one
string, reads those digits back as extents, and fails to build every candidate.
"""

from __future__ import annotations

from typing import Any, List

from tvm import auto_scheduler, relay, te
from tvm.relay.op.strategy import generic, x86


def _compute(attributes: Any, inputs: List[Any], out_type: Any) -> List[Any]:
    data, weight = inputs[0], generic.copy_if_identical(*inputs)
    layout = generic.get_auto_scheduler_rewritten_layout(attributes)
    if layout:
        auto_scheduler.remove_index_check(weight)
    k = te.reduce_axis((0, data.shape[1]), name="k")
    product = te.compute(
        out_type.shape,
        lambda i, j: te.sum(data[i, k].astype(out_type.dtype) * weight[j, k].astype(out_type.dtype), axis=k),
        name="T_dense",
        tag="dense",
        attrs={"layout_free_placeholders": [weight]},
    )
    return [auto_scheduler.rewrite_compute_body(product, layout) if layout else product]


def _strategy(attributes: Any, inputs: List[Any], out_type: Any, target: Any) -> Any:
    strategy = x86.dense_strategy_cpu(attributes, inputs, out_type, target)
    if auto_scheduler.is_auto_scheduler_enabled() and len(inputs[0].shape) == 2:
        strategy.add_implementation(_compute, generic.naive_schedule, name="dense.tkd", plevel=12)
    return strategy


def register() -> None:
    relay.op.strategy.dense_strategy.register("cpu", _strategy, override=True)
    relay.op.strategy.dense_strategy.register("arm_cpu", _strategy, override=True)
