"""Makes a network's plan from the engine's fused graph: it finds the tasks, and the other algorithms of each layer."""

from __future__ import annotations

from typing import Dict, List, Optional, Tuple

from msgspec.structs import replace

from tkd_agent.engines.protocol import Extraction, Task, load_compiler
from tkd_agent.frontend.narrow.network import narrowed
from tkd_agent.frontend.network import Network
from tkd_agent.frontend.progress import counted
from tkd_agent.frontend.rewriting import rewritten
from tkd_agent.frontend.simplify import simplified
from tkd_agent.gpu.kernels import as_written
from tkd_agent.gpu.merging import merge_functions
from tkd_agent.graph.algorithms import DIRECT, UNTUNED, recipes_for
from tkd_agent.graph.artifacts import Artifacts
from tkd_agent.graph.executable import Argument
from tkd_agent.graph.fused import Function, Graph
from tkd_agent.graph.plan import Call, Layer, Plan
from tkd_agent.graph.weights import WeightTransform
from tkd_agent.search.spaces import space_of
from tkd_core.hardware.device import Device
from tkd_core.ir.computation import in_words

_Use = Tuple[str, Tuple[bool, ...]]  # a function's key, and which of its inputs are constants


def make_plan(network: Network, device: Device, artifacts: Artifacts) -> Extraction:
    """Imports the network, writes its plan and its weights to `artifacts`, and returns what there is to decide."""
    lanes, splits_groups = device.vector_bytes // 4, device.kind == "cpu"  # on a GPU each group would be a launch
    path = artifacts.path("rewritten.onnx")
    with simplified(network, device, marks=True) as plain:
        faster = narrowed(plain, path, device) or rewritten(plain, path, lanes, splits_groups)
        graph = load_compiler().fuse(faster, device)
    if device.kind == "gpu":
        merge_functions(graph, device)
    plan = Plan(tensors=list(graph.tensors), inputs=graph.inputs, outputs=graph.outputs)
    planner = _Planner(plan, device)
    for function, inputs, outputs in counted(graph.calls, "planning layer"):
        plan.layers.append(replace(planner.layer(function, inputs, outputs), anchors=graph.anchors.get(outputs[0], ())))
    artifacts.write(plan, graph.weights)
    return plan.extraction()


class _Planner:
    """Adds to a plan the functions, tasks and tensors that each layer's algorithms need."""

    def __init__(self, plan: Plan, device: Device) -> None:
        self._plan, self._device = plan, device
        self._tasks: Dict[_Use, Optional[Task]] = {}
        self._rewritten: Dict[Tuple[_Use, str], Graph[Function]] = {}

    def layer(self, function: Function, inputs: List[int], outputs: List[int]) -> Layer:
        direct, use = self._call(function, inputs, outputs), self._use(function, inputs)
        task, algorithms = self._tasks[use], {DIRECT: [direct]}
        if task is None:
            return Layer(None, algorithms)
        if space_of(task.computation, self._device, task.tiled).rivals_fixed_schedule:
            algorithms[UNTUNED] = [replace(direct, task=None)]
        product = function.product() if task.tiled else None
        if product is None:
            return Layer(task.key, algorithms)

        _, position = product.operands
        constant = self._plan.tensors[inputs[position]].constant
        recipes = recipes_for(product, constant, self._device)
        for name, recipe in recipes.items():
            given = list(inputs)
            if recipe.weights:
                given[position] = self._add(Argument(product.dtype, recipe.weights, constant=True))
                self._plan.transformed[given[position]] = WeightTransform(
                    inputs[position], name, recipe.product.transposed
                )
            if (use, name) not in self._rewritten:
                self._rewritten[use, name] = function.rewrite(recipe)
            algorithms[name] = self._inline(self._rewritten[use, name], given, outputs)
        # Layers with the same product share a group, whatever is fused after it.
        shared = f"{product.first} by {product.second} {product.geometry} {product.transposed} {constant}"
        return Layer(shared if recipes else task.key, algorithms)

    def _inline(self, graph: Graph[Function], inputs: List[int], outputs: List[int]) -> List[Call]:
        """Returns a small graph's calls, on the plan's tensors."""
        numbers = dict(zip([*graph.inputs.values(), *graph.outputs], [*inputs, *outputs]))
        calls = []
        for function, taken, made in graph.calls:
            numbers.update({tensor: self._add(graph.tensors[tensor]) for tensor in made if tensor not in numbers})
            calls.append(self._call(function, [numbers[t] for t in taken], [numbers[t] for t in made]))
        return calls

    def _add(self, tensor: Argument) -> int:
        self._plan.tensors.append(tensor)
        return len(self._plan.tensors) - 1

    def _use(self, function: Function, inputs: List[int]) -> _Use:
        return function.key, tuple(self._plan.tensors[tensor].constant for tensor in inputs)

    def _call(self, function: Function, inputs: List[int], outputs: List[int]) -> Call:
        if function.key not in self._plan.functions:
            self._plan.functions[function.key] = function.saved()
            self._plan.names[function.key] = function.name
            if function.is_reshape:
                self._plan.reshapes.append(function.key)
        _, constants = use = self._use(function, inputs)
        if use not in self._tasks:
            self._tasks[use] = self._task(function, constants)
        task = self._tasks[use]
        return Call(function.key, inputs, outputs, task.key if task else None)

    def _task(self, function: Function, constants: Tuple[bool, ...]) -> Optional[Task]:
        found = function.task(constants)
        if found and self._device.kind == "gpu":
            found = as_written(found, function.formula(), self._device)
        if found is None:
            return None
        computation = in_words(found.computation)
        space = space_of(computation, self._device, found.may_tile)
        task = Task(found.key, function.name, computation, found.arguments, space.tiled, space.fill, found.saved)
        self._plan.tasks[task.key] = task
        return task
