"""A network as calls of kernels, with every algorithm for each layer.

It is made once and stored beside the model, so that the final compile repeats none of the graph's passes.
"""

from __future__ import annotations

from collections import Counter
from typing import Dict, List, Optional, Tuple

from msgspec import Struct

from tkd_agent.engines.protocol import Algorithm, Decision, Extraction, FixedKernel, Task
from tkd_agent.graph.algorithms import DIRECT
from tkd_agent.graph.executable import Argument, Label
from tkd_agent.graph.weights import WeightTransform


class Call(Struct):
    """One call of a fused function. With no task, the function has its fixed schedule."""

    function: str
    inputs: List[int]  # tensors, by number
    outputs: List[int]
    task: Optional[str] = None


class Layer(Struct):
    """One fused function of the network. Layers of one group take the same algorithm."""

    group: Optional[str]  # None if there is nothing to decide
    algorithms: Dict[str, List[Call]]
    anchors: Tuple[str, ...] = ()  # some of the ONNX tensors that it computes


class Plan(Struct):
    """All that compiling needs to know of a network, except for the values of its weights."""

    tensors: List[Argument] = []
    inputs: Dict[str, int] = {}
    outputs: List[int] = []
    layers: List[Layer] = []
    functions: Dict[str, str] = {}  # as the engine saved them, by key
    names: Dict[str, str] = {}  # of their operators
    reshapes: List[str] = []  # the functions whose result is their first input's memory
    tasks: Dict[str, Task] = {}
    stored: Dict[int, int] = {}  # where each of the model's weights begins in the file of weights
    transformed: Dict[int, WeightTransform] = {}  # weights that are made from others, for one algorithm

    def labelled_calls(self, decision: Decision) -> List[Tuple[Call, Label]]:
        """Returns the network's calls in order, with the decided algorithm of each layer."""
        labelled = []
        for layer in self.layers:
            algorithm = decision.algorithms.get(layer.group or "", DIRECT)
            for call in layer.algorithms[algorithm]:
                operations = self.tasks[call.task].operations if call.task else 0
                label = Label(self.names[call.function], layer.anchors, algorithm if layer.group else "", operations)
                labelled.append((call, label))
        return labelled

    def calls(self, decision: Decision) -> List[Call]:
        return [call for call, _ in self.labelled_calls(decision)]

    def direct_calls(self) -> List[Call]:
        return self.calls(Decision({}, {}))

    def extraction(self) -> Extraction:
        """Returns what the plan leaves for the search to decide."""
        groups: Dict[str, Dict[str, List[Call]]] = {}
        fixed: Dict[str, FixedKernel] = {}
        for layer in self.layers:
            if layer.group is None:
                continue
            for algorithm, calls in layer.algorithms.items():
                groups.setdefault(layer.group, {}).setdefault(algorithm, []).extend(calls)
                fixed.update((call.function, self._fixed_kernel(call)) for call in calls if not call.task)
        return Extraction(
            tasks=list(self.tasks.values()),
            fixed_kernels=list(fixed.values()),
            groups={group: [_algorithm(*each) for each in rivals.items()] for group, rivals in groups.items()},
            kernels=len({call.function for call in self.direct_calls()}),
            weight_bytes=sum(self.tensors[tensor].size for tensor in self.stored),
        )

    def _fixed_kernel(self, call: Call) -> FixedKernel:
        arguments = tuple(self.tensors[tensor] for tensor in call.inputs + call.outputs)
        return FixedKernel(call.function, arguments, self.functions[call.function])


def _algorithm(name: str, calls: List[Call]) -> Algorithm:
    return Algorithm(name, Counter(c.task for c in calls if c.task), Counter(c.function for c in calls if not c.task))
