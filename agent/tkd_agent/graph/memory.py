"""Plans which tensors share memory, and where that memory lies."""

from __future__ import annotations

from typing import Dict, List, NamedTuple, Optional, Sequence

from tkd_agent.graph.executable import Argument, Step

_ALIGNMENT = 256  # bytes: a CPU's kernels assume 64, and a GPU's transfers are quickest from 256


class Buffer(NamedTuple):
    """A stretch of the arena or of the weights, in which tensors live."""

    offset: int  # among the weights if it has one, and else in the arena
    size: int
    weight: Optional[int]  # the constant tensor that fills it


class MemoryPlan(NamedTuple):
    """Where each of a network's tensors lives while it runs."""

    buffers: List[Buffer]
    homes: Dict[int, int]  # the buffer of each tensor
    arena_bytes: int
    weight_bytes: int


def plan_memory(
    tensors: Sequence[Argument], inputs: Sequence[int], steps: Sequence[Step], outputs: Sequence[int]
) -> MemoryPlan:
    """Inputs and weights have buffers of their own. A result takes the buffer of one that nothing reads any more.

    Of those that are large enough, it takes the one that was freed last, which is still in the caches.
    """
    origins = {step.outputs[0]: step.inputs[0] for step in steps if step.code is None}
    for view in origins:
        origins[view] = origins.get(origins[view], origins[view])
    uses = [[origins.get(tensor, tensor) for tensor in step.inputs + step.outputs] for step in steps]
    uses.append([origins.get(tensor, tensor) for tensor in outputs])
    last_use = {tensor: number for number, used in enumerate(uses) for tensor in used}

    own = list(dict.fromkeys([*inputs, *(tensor for tensor in last_use if tensors[tensor].constant)]))
    homes = {tensor: number for number, tensor in enumerate(own)}
    sizes = [tensors[tensor].size for tensor in own]
    free: List[int] = []
    for number, step in enumerate(steps):
        for tensor in step.outputs if step.code else ():
            if not free:
                free.append(len(sizes))
                sizes.append(0)
            size = tensors[tensor].size
            homes[tensor] = home = max(reversed(free), key=lambda buffer: min(sizes[buffer], size))
            sizes[home] = max(sizes[home], size)
            free.remove(home)
        ended = (tensor for tensor in dict.fromkeys(uses[number]) if last_use[tensor] == number)
        free += [homes[tensor] for tensor in ended if homes[tensor] >= len(own)]
    homes.update((view, homes[origin]) for view, origin in origins.items())

    weights = {homes[tensor]: tensor for tensor in own[len(inputs) :]}
    buffers, ends = [], {True: 0, False: 0}  # of the weights, and of the arena
    for home, size in enumerate(sizes):
        buffers.append(Buffer(ends[home in weights], size, weights.get(home)))
        ends[home in weights] += size + -size % _ALIGNMENT
    return MemoryPlan(buffers, homes, arena_bytes=ends[False], weight_bytes=ends[True])
