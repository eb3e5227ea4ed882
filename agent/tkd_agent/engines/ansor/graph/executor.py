"""The graph that TVM's executor runs: its nodes, and the memory that their results share."""

from __future__ import annotations

import json
from typing import Any, Dict, List, NamedTuple, Sequence, Tuple

from tkd_agent.engines import Argument

RESHAPE = "__nop"  # the executor's name for a node that shares its input's memory


class Node(NamedTuple):
    kernel: str
    inputs: List[int]
    outputs: List[int]


def _share_memory(tensors: Sequence[Argument], nodes: Sequence[Node], kept: Sequence[int]) -> Dict[int, int]:
    """The buffer of each result. The one that was freed last is still in the caches, and is taken first."""
    owner: Dict[int, int] = {}
    last_use: Dict[int, int] = {}
    for number, node in enumerate(nodes):
        for tensor in node.outputs:
            owner[tensor] = owner[node.inputs[0]] if node.kernel == RESHAPE else tensor
        last_use.update((owner[tensor], number) for tensor in node.inputs + node.outputs if tensor in owner)
    last_use.update((owner[tensor], len(nodes)) for tensor in kept if tensor in owner)

    buffers: Dict[int, int] = {}
    sizes: List[int] = []
    free: List[int] = []
    for number, node in enumerate(nodes):
        for tensor in () if node.kernel == RESHAPE else node.outputs:
            if not free:
                free.append(len(sizes))
                sizes.append(0)
            size = tensors[tensor].size
            buffers[tensor] = buffer = max(reversed(free), key=lambda buffer: min(sizes[buffer], size))
            sizes[buffer] = max(sizes[buffer], size)
            free.remove(buffer)
        touched = dict.fromkeys(owner[tensor] for tensor in node.inputs + node.outputs if tensor in owner)
        free += [buffers[tensor] for tensor in touched if last_use[tensor] == number]
    return {tensor: buffers[first] for tensor, first in owner.items()}


def executor_graph(
    tensors: Sequence[Argument], named: Dict[str, int], nodes: Sequence[Node], outputs: Sequence[int]
) -> str:
    """`named` are the inputs and the weights."""
    shared = _share_memory(tensors, nodes, outputs)
    written: List[Dict[str, Any]] = [{"op": "null", "name": name, "inputs": []} for name in named]
    places: Dict[int, Tuple[int, int, int]] = {tensor: (n, 0, 0) for n, tensor in enumerate(named.values())}
    starts = list(range(len(named) + 1))
    for node in nodes:
        counts = {"num_inputs": str(len(node.inputs)), "num_outputs": str(len(node.outputs))}
        attributes = {"func_name": node.kernel, "flatten_data": "0", **counts}
        inputs = [places[tensor] for tensor in node.inputs]
        places.update((tensor, (len(written), n, 0)) for n, tensor in enumerate(node.outputs))
        written.append({"op": "tvm_op", "name": f"{node.kernel}_{len(written)}", "attrs": attributes, "inputs": inputs})
        starts.append(len(places))
    storage = [len(named) + shared[tensor] if tensor in shared else n for n, tensor in enumerate(places)]
    return json.dumps({
        "nodes": written,
        "arg_nodes": list(range(len(named))),
        "node_row_ptr": starts,
        "heads": [places[tensor] for tensor in outputs],
        "attrs": {
            "dltype": ["list_str", [tensors[tensor].dtype for tensor in places]],
            "shape": ["list_shape", [tensors[tensor].shape for tensor in places]],
            "storage_id": ["list_int", storage],
        },
    })  # fmt: skip
