"""A repair that stock Ansor needs to tune a dense layer of several rows with packed weights.

TVM 0.19 names that operator's axes `i0` and `i1`, and Ansor's packing reads the digits as extents.
"""

from __future__ import annotations

from typing import Any, List

from tvm import auto_scheduler, relay, te
from tvm.relay.op.strategy import generic, x86


def _compute(attributes: Any, inputs: List[Any], out_type: Any) -> List[Any]:
    data, weight = inputs
    layout, k = generic.get_auto_scheduler_rewritten_layout(attributes), te.reduce_axis((0, data.shape[1]), name="k")
    if layout:
        auto_scheduler.remove_index_check(weight)
    free = {"layout_free_placeholders": [weight]}
    product = te.compute(out_type.shape, lambda i, j: te.sum(data[i, k] * weight[j, k], k), "T_dense", attrs=free)
    return [auto_scheduler.rewrite_compute_body(product, layout) if layout else product]


def _strategy(attributes: Any, inputs: List[Any], out_type: Any, target: Any) -> Any:
    strategy = x86.dense_strategy_cpu(attributes, inputs, out_type, target)
    if auto_scheduler.is_auto_scheduler_enabled() and int(inputs[0].shape[0]) > 1:
        strategy.add_implementation(_compute, generic.naive_schedule, name="dense.packed", plevel=12)
    return strategy


def repair_dense() -> None:
    relay.op.strategy.dense_strategy.register("cpu", _strategy, override=True)
