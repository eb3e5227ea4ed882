"""A network as calls of kernels, with every way in which each layer can be computed.

It is made once and kept beside the model, so that the final compile repeats none of the graph's passes.
"""

from __future__ import annotations

import io
from collections import Counter
from pathlib import Path
from typing import Any, Dict, Iterable, List, NamedTuple, Optional, Tuple

import msgspec
import numpy as np
from msgspec import Struct

from tkd_agent.engines.protocol import Argument, Decision, Extraction, Fixture, Task, Way
from tkd_agent.frontend.network import Network
from tkd_agent.graph.algorithms import reform
from tkd_core.hardware.device import Device
from tkd_core.system.files import write_file

DIRECT, UNTUNED = "direct", "untuned"


class Call(Struct):
    function: str
    inputs: List[int]  # tensors, by number
    outputs: List[int]
    task: Optional[str] = None


class Layer(Struct):
    choice: Optional[str]
    ways: Dict[str, List[Call]]


class Plan(Struct):
    tensors: List[Argument] = []
    inputs: Dict[str, int] = {}
    outputs: List[int] = []
    layers: List[Layer] = []
    functions: Dict[str, str] = {}  # fused functions, as JSON
    tasks: Dict[str, Task] = {}
    reformed: Dict[int, Tuple[int, str]] = {}  # weights that are made from others, for one way
    reshapes: List[str] = []  # the functions whose result is their first input's memory

    def calls(self, decision: Decision) -> List[Call]:
        return [call for layer in self.layers for call in layer.ways[decision.ways.get(layer.choice or "", DIRECT)]]

    def direct_calls(self) -> List[Call]:
        return [call for layer in self.layers for call in layer.ways[DIRECT]]

    def weight(self, tensor: int, stored: Any) -> np.ndarray:
        if tensor not in self.reformed:
            return np.asarray(stored[str(tensor)])
        source, way = self.reformed[tensor]
        return reform(self.weight(source, stored), way, self.tensors[tensor].shape)


class Kept(NamedTuple):
    plan: Path
    weights: Path

    @classmethod
    def beside(cls, network: Network, device: Device) -> Kept:
        return cls(network.kept(device, "plan.json"), network.kept(device, "weights.npz"))


def keep(plan: Plan, tasks: Iterable[Optional[Task]], weights: Dict[str, Any], kept: Kept) -> Extraction:
    """Writes the plan, and returns what it leaves to decide. `weights` are by their tensors' numbers."""
    plan.tasks = {task.key: task for task in tasks if task}
    archive = io.BytesIO()
    np.savez(archive, **weights)
    write_file(kept.weights, archive.getvalue())
    write_file(kept.plan, msgspec.json.encode(plan))
    calls: Dict[str, Dict[str, List[Call]]] = {}
    for layer in plan.layers:
        for way, some in layer.ways.items() if layer.choice else ():
            calls.setdefault(str(layer.choice), {}).setdefault(way, []).extend(some)
    fixed = {c.function: c for ways in calls.values() for some in ways.values() for c in some if not c.task}
    return Extraction(
        tasks=list(plan.tasks.values()),
        fixtures=[
            Fixture(name, tuple(plan.tensors[t] for t in c.inputs + c.outputs), plan.functions[name])
            for name, c in fixed.items()
        ],
        choices={choice: [_way(*way) for way in ways.items()] for choice, ways in calls.items()},
        kernels=len({call.function for call in plan.direct_calls()}),
        weight_bytes=sum(weight.nbytes for weight in weights.values()),
    )


def _way(name: str, calls: List[Call]) -> Way:
    return Way(name, Counter(c.task for c in calls if c.task), Counter(c.function for c in calls if not c.task))
