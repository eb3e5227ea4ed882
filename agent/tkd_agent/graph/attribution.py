"""Says which of the model's ONNX nodes each kernel computes.

TVM's passes keep the origin of only some operators. Those are a kernel's anchors, and every other node is counted
with the nearest kernel that has one.
"""

from __future__ import annotations

from typing import Any, Dict, List, Sequence

from tkd_agent.bands.chains import Chain
from tkd_agent.frontend.network import origin_of
from tkd_agent.graph.executable import Executable, Step
from tkd_core.jobs.graphs import varying
from tkd_core.jobs.profile import KernelProfile

_FOLDED_BACKWARDS = "BatchNormalization", "Dropout", "Identity"  # these vanish into the node before them


def describe_kernels(executable: Executable, graph: Any, chains: Sequence[Chain] = ()) -> List[KernelProfile]:
    """Describes each step that runs a kernel, in order, with no time yet. `graph` is the model's."""
    steps = [step for step in executable.steps if step.code]
    numbers = {n: number for number, chain in enumerate(chains, 1) for n in range(chain.first, chain.end)}
    chained = (numbers.get(n, 0) for n, step in enumerate(executable.steps) if step.code)
    layers: List[List[Step]] = []  # the kernels of one algorithm, such as Winograd's three, share their nodes
    for step in steps:
        anchors, algorithm = step.label.anchors, step.label.algorithm
        if layers and anchors and algorithm and anchors == layers[-1][-1].label.anchors:
            layers[-1].append(step)
        else:
            layers.append([step])
    by_layer, described = nodes_of(graph, [layer[0].label.anchors for layer in layers]), []
    for step, nodes in ((step, nodes) for layer, nodes in zip(layers, by_layer) for step in layer):
        shapes = ["x".join(map(str, executable.tensors[tensor].shape)) or "1" for tensor in step.outputs]
        described.append(
            KernelProfile(
                name=step.label.name,
                nodes=nodes,
                shape=", ".join(shapes),
                algorithm=step.label.algorithm,
                operations=step.label.operations,
                launches=len(step.code.launches) if step.code and not step.code.function else 1,
                chain=next(chained),
            )
        )
    return described


def nodes_of(graph: Any, anchors: Sequence[Sequence[str]]) -> List[List[str]]:
    """Returns the names of each kernel's nodes. One with no name goes by its output, and constants are left out."""
    weights = {weight.name for weight in graph.initializer}
    computed = varying(graph.node, {value.name for value in graph.input} - weights)
    nodes = [node for node in graph.node if computed.intersection(node.output)]
    makers = {name: number for number, node in enumerate(nodes) for name in node.output if name}
    owners: Dict[int, List[int]] = {}  # the kernels of each node
    for kernel, names in enumerate(anchors):
        for number in {makers[name] for name in map(origin_of, names) if name in makers}:
            owners.setdefault(number, []).append(kernel)

    def inherit(number: int) -> None:
        before = [owners[makers[name]] for name in nodes[number].input if makers.get(name) in owners]
        if before and number not in owners:
            owners[number] = [max(map(max, before))]

    for number, node in enumerate(nodes):
        if node.op_type in _FOLDED_BACKWARDS:
            inherit(number)
    readers: Dict[str, int] = {}  # the first kernel that reads each tensor
    for number in reversed(range(len(nodes))):
        after = [readers[name] for name in nodes[number].output if name in readers]
        if after and number not in owners:
            owners[number] = [min(after)]
        for name in nodes[number].input if number in owners else ():
            readers[name] = min(readers.get(name, len(anchors)), *owners[number])
    for number in range(len(nodes)):
        inherit(number)

    found: List[List[str]] = [[] for _ in anchors]
    for number in sorted(owners):
        for kernel in owners[number]:
            found[kernel].append(nodes[number].name or nodes[number].output[0])
    return found
