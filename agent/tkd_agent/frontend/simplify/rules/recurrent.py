"""RNN, GRU and LSTM, one direction at a time.

A single step becomes plain operators, whose products are tuned. A usual layer of more steps stays one node, which
the engines give to the runtime's loop. Any other is unrolled.
"""

from __future__ import annotations

from typing import Callable, Dict, List, NamedTuple, Optional

import numpy as np

from tkd_agent.frontend.simplify.rules.arithmetic import activated
from tkd_agent.frontend.simplify.values import Call, Replacement, Rule, Unsupported, Value, stack

_GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
_USUAL = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}
_WITH_ALPHA, _WITH_BETA = {"Elu", "HardSigmoid", "LeakyRelu", "ThresholdedRelu"}, {"HardSigmoid"}
_LANES = 4  # of the runtime's loop
_MOST_UNROLLED = 128  # steps

_Activation = Callable[[Value], Value]


class _Direction(NamedTuple):
    """One direction's operands."""

    x: Value  # [steps, batch, inputs]
    of_input: Value  # [gates * hidden, inputs]
    of_state: Value  # [gates * hidden, hidden]
    biases: Value  # [2, gates * hidden], for those two products
    states: List[Value]  # each [batch, hidden]: the hidden one, and an LSTM's cells
    backwards: bool


def _activations(call: Call, direction: int) -> List[_Activation]:
    usual, bound = _USUAL[call.operator], call.get("clip")
    alphas, betas = iter(call.get("activation_alpha", ())), iter(call.get("activation_beta", ()))

    def function(name: str) -> _Activation:
        given = next(alphas, None) if name in _WITH_ALPHA else None, next(betas, None) if name in _WITH_BETA else None
        parameters = [each for each in given if each is not None]
        return lambda x: activated(x.clip(-bound, bound) if bound else x, name, parameters)

    return list(map(function, call.get("activations", usual * 2)))[direction * len(usual) :][: len(usual)]


def _step(
    call: Call, layer: _Direction, given: Value, activations: List[_Activation], peepholes: Optional[Value]
) -> List[Value]:
    """Returns the next states. `given` is this step's input times its weights, with their bias."""
    state, first, hidden = layer.states[0], activations[0], layer.states[0].shape[1]
    weights, bias, parts = layer.of_state.transpose(1, 0), layer.biases.take(0, 1), [hidden] * _GATES[call.operator]
    recurrent = state @ weights + bias
    if call.operator == "RNN":
        return [first(given + recurrent)]
    if call.operator == "GRU":
        own = given.split(1, parts)
        if call.get("linear_before_reset"):
            *gates, last = recurrent.split(1, parts)
            update, reset = (first(one + other) for one, other in zip(own, gates))
            last = reset * last
        else:
            gates = (state @ weights.slice(1, 0, 2 * hidden) + bias.slice(0, 0, 2 * hidden)).split(1, parts[:2])
            update, reset = (first(one + other) for one, other in zip(own, gates))
            last = (reset * state) @ weights.split(1, parts)[2] + bias.split(0, parts)[2]
        new = activations[1](own[2] + last)
        return [new + update * (state - new)]

    def peeping(gate: Value, number: int, cells: Value) -> Value:
        return first(gate + peepholes.split(0, parts[:3])[number] * cells if peepholes else gate)

    (taken, shown, kept, new), cells = (given + recurrent).split(1, parts), layer.states[1]
    taken = peeping(taken, 0, cells)
    kept = 1 - taken if call.get("input_forget") else peeping(kept, 2, cells)
    cells = kept * cells + taken * activations[1](new)
    return [peeping(shown, 1, cells) * activations[2](cells), cells]


def _unrolled(call: Call, layer: _Direction, direction: int, lengths: Optional[Value]) -> List[Value]:
    steps, peepholes, outputs = layer.x.shape[0], call.optional(7), {}
    if steps > _MOST_UNROLLED:
        raise Unsupported(
            f"has over {_MOST_UNROLLED} steps, and TKD has no loop for a layer of its kind on this device"
        )
    given = layer.x.reshape(-1, layer.x.shape[2]) @ layer.of_input.transpose(1, 0) + layer.biases.take(0, 0)
    activations, by_step = _activations(call, direction), given.split(0, [layer.x.shape[1]] * steps)
    for step in range(steps)[:: -1 if layer.backwards else 1]:
        states = _step(call, layer, by_step[step], activations, peepholes and peepholes.take(0, direction))
        outputs[step] = states[0]
        if lengths:
            is_running = lengths.reshape(-1, 1).apply("Greater", step)
            outputs[step] = is_running.apply("Where", states[0], 0)
            states = [is_running.apply("Where", new, old) for new, old in zip(states, layer.states)]
        layer = layer._replace(states=states)
    return [stack(0, [outputs[step] for step in range(steps)]), *layer.states]


def _looped(call: Call, layer: _Direction) -> List[Value]:
    """The hidden size is padded to whole vectors. The further units have no weights, so nothing reads them."""
    gates, (_, batch, inputs), hidden = _GATES[call.operator], layer.x.shape, layer.states[0].shape[1]
    extra = -hidden % _LANES
    operands = (
        layer.x,
        layer.of_input.reshape(gates, hidden, inputs).pad([0] * 3, [0, extra, 0]).reshape(1, -1, inputs),
        layer.of_state.reshape(gates, hidden, hidden).pad([0] * 3, [0, extra, extra]).reshape(1, -1, hidden + extra),
        layer.biases.reshape(-1, hidden).pad([0, 0], [0, extra]).reshape(1, -1),
        None,
        *(state.pad([0, 0], [0, extra]).reshape(1, batch, -1) for state in layer.states),
    )
    attributes = {"hidden_size": hidden + extra, "direction": "reverse" if layer.backwards else "forward"}
    if call.get("linear_before_reset"):
        attributes["linear_before_reset"] = 1
    results = call.graph.keep(Call(call.graph, call.operator, operands, attributes, 1 + len(layer.states)))
    outputs, *states = (each.reshape(-1, batch, hidden + extra).slice(2, 0, hidden) for each in results)
    return [outputs, *(state.reshape(batch, hidden) for state in states)]


def _recurrent(call: Call) -> Replacement:
    x, of_input, of_state, lengths = call.input(0), call.input(1), call.input(2), call.optional(4)
    batch_first, (count, rows, hidden) = call.get("layout"), of_state.shape
    x = x.transpose(1, 0, 2) if batch_first else x
    steps, batch, _ = x.shape
    biases = call.optional(3) or call.graph.constant(np.zeros((count, 2 * rows)), x.dtype)
    starts = [call.optional(position) for position in (5, 6)[: 2 if call.operator == "LSTM" else 1]]
    starts = [start and (start.transpose(1, 0, 2) if batch_first else start) for start in starts]
    zeros = call.graph.constant(np.zeros((count, batch, hidden)), x.dtype)
    if lengths and lengths.is_known and lengths.array.min() >= steps:
        lengths = None
    usual = _USUAL[call.operator] * count
    is_unusual = lengths or call.optional(7) or call.get("clip") or call.get("input_forget")
    has_loop = call.graph.loops and x.dtype == np.float32 and call.get("activations", usual) == usual and not is_unusual
    results = []
    for n in range(count):
        weights = of_input.take(0, n), of_state.take(0, n), biases.take(0, n).reshape(2, -1)
        backwards = n == 1 or call.get("direction") == "reverse"
        layer = _Direction(x, *weights, [(start or zeros).take(0, n) for start in starts], backwards)
        results.append(_looped(call, layer) if has_loop and steps > 1 else _unrolled(call, layer, n, lengths))
    outputs, *states = zip(*results)
    if batch_first:
        return [stack(1, outputs).transpose(2, 0, 1, 3), *(stack(1, each) for each in states)]
    return [stack(1, outputs), *(stack(0, each) for each in states)]


RULES: Dict[str, Rule] = dict.fromkeys(_GATES, _recurrent)
