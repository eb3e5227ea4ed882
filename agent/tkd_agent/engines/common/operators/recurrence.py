"""A recurrent layer as the simplifier leaves it: one product for all its inputs, and then the runtime's loop."""

from __future__ import annotations

from typing import Any, Dict, List, NamedTuple, Sequence, Tuple

from tvm import te

from tkd_agent.engines.common.dialect import tir

OPERATORS = "RNN", "GRU", "LSTM"


class Loop(NamedTuple):
    """The numbers that `recurrence` in the runtime takes, in its order."""

    steps: int
    batch: int
    units: int
    gates: int
    backwards: int
    resets_after: int

    @classmethod
    def of(cls, inputs: Sequence[int], weights: Sequence[int], attributes: Dict[str, Any]) -> Loop:
        """Reads a node, from the shapes of its first two operands."""
        units, backwards = attributes["hidden_size"], attributes["direction"] == b"reverse"
        resets_after = attributes.get("linear_before_reset", 0)
        return cls(inputs[0], inputs[1], units, weights[1] // units, int(backwards), resets_after)

    @property
    def shape(self) -> Tuple[int, ...]:
        """The result has each step's hidden state, and then an LSTM's last cells."""
        return self.steps + 1, self.batch, self.units

    @property
    def outputs(self) -> List[Tuple[int, int, Tuple[int, ...]]]:
        """Each of the node's outputs is some rows of the result, from a first to an end, in a shape."""
        last, state = 0 if self.backwards else self.steps - 1, (1, self.batch, self.units)
        return [(0, self.steps, (self.steps, *state)), (last, last + 1, state), (self.steps, self.steps + 1, state)]

    def compute(self, *operands: Any) -> Any:
        """The operands are the inputs' products, the state's transposed weights, the biases, and the first states."""

        def call(inputs: Any, outputs: Any) -> Any:
            products, weights, biases, *states = (buffer.data for buffer in inputs)
            tensors = products, weights, biases, states[0], states[-1], outputs[0].data
            return tir.call_extern("int32", "recurrence", *tensors, *(tir.const(number, "int64") for number in self))

        return te.extern([self.shape], list(operands), call, dtype="float32", name="recurrence")
