"""A network as calls of kernels, with every algorithm for each layer.

It is made once and kept beside the model, so that the final compile repeats none of the graph's passes.
"""

from __future__ import annotations

import io
from collections import Counter
from functools import lru_cache
from pathlib import Path
from typing import Any, Dict, Iterable, List, NamedTuple, Optional, Tuple

import msgspec
import numpy as np
from msgspec import Struct

from tkd_agent.engines.protocol import Algorithm, Argument, Decision, Extraction, FixedKernel, Task
from tkd_agent.frontend.network import Network
from tkd_agent.graph.algorithms import transform_weights
from tkd_core.hardware.device import Device
from tkd_core.system.files import write_file

DIRECT, UNTUNED = "direct", "untuned"


class Call(Struct):
    function: str
    inputs: List[int]  # tensors, by number
    outputs: List[int]
    task: Optional[str] = None


class Layer(Struct):
    group: Optional[str]
    algorithms: Dict[str, List[Call]]


class Plan(Struct):
    tensors: List[Argument] = []
    inputs: Dict[str, int] = {}
    outputs: List[int] = []
    layers: List[Layer] = []
    functions: Dict[str, str] = {}  # fused functions, as JSON
    tasks: Dict[str, Task] = {}
    transformed: Dict[int, Tuple[int, str]] = {}  # weights that are made from others, for one algorithm
    reshapes: List[str] = []  # the functions whose result is their first input's memory

    def calls(self, decision: Decision) -> List[Call]:
        return [
            call
            for layer in self.layers
            for call in layer.algorithms[decision.algorithms.get(layer.group or "", DIRECT)]
        ]

    def direct_calls(self) -> List[Call]:
        return [call for layer in self.layers for call in layer.algorithms[DIRECT]]

    def weight(self, tensor: int, stored: Any) -> np.ndarray:
        if tensor not in self.transformed:
            return np.asarray(stored[str(tensor)])
        source, algorithm = self.transformed[tensor]
        return transform_weights(self.weight(source, stored), algorithm, self.tensors[tensor].shape)


class Artifacts(NamedTuple):
    plan: Path
    weights: Path

    @classmethod
    def beside(cls, network: Network, device: Device) -> Artifacts:
        return cls(network.artifact(device, "plan.json"), network.artifact(device, "weights.npz"))

    def read_plan(self) -> Plan:
        """A builder asks for it at every kernel, so it is decoded again only when the file has changed."""
        return _decode_plan(self.plan, self.plan.stat().st_mtime_ns)


@lru_cache(maxsize=1)
def _decode_plan(path: Path, written: int) -> Plan:
    return msgspec.json.decode(path.read_bytes(), type=Plan)


def keep(plan: Plan, tasks: Iterable[Optional[Task]], weights: Dict[str, Any], artifacts: Artifacts) -> Extraction:
    """Writes the plan, and returns what it leaves to decide. `weights` are by their tensors' numbers."""
    plan.tasks = {task.key: task for task in tasks if task}
    archive = io.BytesIO()
    np.savez(archive, **weights)
    write_file(artifacts.weights, archive.getvalue())
    write_file(artifacts.plan, msgspec.json.encode(plan))
    calls: Dict[str, Dict[str, List[Call]]] = {}
    for layer in plan.layers:
        for algorithm, some in layer.algorithms.items() if layer.group else ():
            calls.setdefault(str(layer.group), {}).setdefault(algorithm, []).extend(some)
    fixed = {c.function: c for algorithms in calls.values() for some in algorithms.values() for c in some if not c.task}
    return Extraction(
        tasks=list(plan.tasks.values()),
        fixed_kernels=[
            FixedKernel(name, tuple(plan.tensors[t] for t in c.inputs + c.outputs), plan.functions[name])
            for name, c in fixed.items()
        ],
        groups={
            group: [_algorithm(*algorithm) for algorithm in algorithms.items()] for group, algorithms in calls.items()
        },
        kernels=len({call.function for call in plan.direct_calls()}),
        weight_bytes=sum(weight.nbytes for weight in weights.values()),
    )


def _algorithm(name: str, calls: List[Call]) -> Algorithm:
    return Algorithm(name, Counter(c.task for c in calls if c.task), Counter(c.function for c in calls if not c.task))
