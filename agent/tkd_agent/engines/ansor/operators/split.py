"""A split reduction as two of Relay's operators: a tuned product in parts, and their sum."""

from __future__ import annotations

import json
from typing import Any, List, Sequence

from tvm import relay, te

from tkd_agent.engines.ansor.graph.rewriting import call_operator, register_operator
from tkd_agent.engines.common.operators import split
from tkd_agent.graph.algorithms import Geometry, Product

_PRODUCT, _SUM = "product_in_parts", "tkd.sum_of_parts"  # the first is a task, as nothing is that begins with "tkd."


def product_in_parts(first: Any, second: Any, product: Product) -> Any:
    return call_operator(_PRODUCT, [first, second], product.result, product=json.dumps(product))


def sum_of_parts(parts: Any, shape: Sequence[int]) -> Any:
    return call_operator(_SUM, [parts], shape)


def _compute_product(attributes: Any, inputs: List[Any], out_type: Any) -> List[Any]:
    product = Product(*json.loads(str(attributes["product"])))
    geometry = Geometry(*product.geometry) if product.geometry else None
    return [split.product_in_parts(inputs[0], inputs[1], product._replace(geometry=geometry))]


def _compute_sum(attributes: Any, inputs: List[Any], out_type: Any) -> List[Any]:
    return [split.sum_of_parts(inputs[0])]


def _schedule(attributes: Any, outputs: List[Any], target: Any) -> Any:
    """A thread for each result. This serves only where the kernel that TKD has written fails."""
    (output,) = outputs
    schedule = te.create_schedule(output.op)
    te.schedule.AutoInlineInjective(schedule)
    stage = schedule[output]
    block, thread = stage.split(stage.fuse(*output.op.axis), int(target.max_num_threads))
    stage.bind(block, te.thread_axis("blockIdx.x"))
    stage.bind(thread, te.thread_axis("threadIdx.x"))
    return schedule


def register() -> None:
    """Defines the operators in Relay."""
    register_operator(_PRODUCT, _compute_product, _schedule, relay.op.OpPattern.OUT_ELEMWISE_FUSABLE, 2)
    register_operator(_SUM, _compute_sum, _schedule, relay.op.OpPattern.INJECTIVE)
