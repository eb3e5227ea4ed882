"""A recurrent layer in Relay, whose own importer would unroll it."""

from __future__ import annotations

from typing import Any, Dict, List

from tvm import relay, te
from tvm.relay.frontend.common import infer_shape

from tkd_agent.engines.ansor.graph.rewriting import call_operator, register_operator
from tkd_agent.engines.common.operators.recurrence import Loop

_NAME = "tkd.recurrence"


def convert(inputs: Any, attributes: Dict[str, Any], weights: Any) -> Any:
    """Imports an RNN, a GRU or an LSTM that the simplifier has left."""
    x, of_input, of_state, biases, _, *states = inputs
    loop = Loop.of(infer_shape(x), infer_shape(of_input), attributes)
    rows, of_input = relay.reshape(x, (loop.steps * loop.batch, -1)), relay.squeeze(of_input, [0])
    operands = [relay.nn.dense(rows, of_input), relay.transpose(of_state, (0, 2, 1)), biases, *states]
    result = call_operator(_NAME, operands, loop.shape, **loop._asdict())
    outputs = [relay.reshape(relay.strided_slice(result, [first], [end]), shape) for first, end, shape in loop.outputs]
    return relay.TupleWrapper(relay.Tuple(outputs[: 1 + len(states)]), 1 + len(states))


def _compute(attributes: Any, inputs: List[Any], out_type: Any) -> List[Any]:
    return [Loop._make(int(attributes[name]) for name in Loop._fields).compute(*inputs)]


def _schedule(attributes: Any, outputs: List[Any], target: Any) -> Any:
    return te.create_schedule(outputs[0].op)


def register() -> None:
    """Defines the loop as an operator, of four inputs or five."""
    register_operator(_NAME, _compute, _schedule, relay.op.OpPattern.OPAQUE, inputs=-1)
