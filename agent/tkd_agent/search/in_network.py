"""Chooses programs and algorithms by their times inside the whole network.

A trial has its activations warm, and meets no other kernel's weights. So what wins alone may lose in place.
"""

from __future__ import annotations

import math
import statistics
from typing import Dict, List, Optional, Sequence, Tuple

from tkd_agent.engines.protocol import Decision
from tkd_agent.graph.plan import Call, Plan
from tkd_core.jobs.profile import NetworkProfile
from tkd_core.records.program import Program

_NOISE = 1.03  # times the fastest, within which the smaller weights win


def best_of(plan: Plan, entrants: Sequence[Tuple[Decision, NetworkProfile]]) -> Decision:
    """Takes each task's fastest program, and each group's fastest algorithm, from some profiled libraries.

    The first entrant is the search's own choice.
    """
    samples: Dict[Tuple[str, Optional[Program]], List[float]] = {}  # ms, by task or fixed function, and program
    for decision, profile in entrants:
        calls = [call for call in plan.calls(decision) if call.function not in plan.reshapes]
        for call, kernel in zip(calls, profile.kernels):
            samples.setdefault((_name(call), decision.programs.get(call.task or "")), []).append(kernel.ms or 0)
    fastest: Dict[str, Tuple[float, Optional[Program]]] = {}
    for (name, program), times in samples.items():
        if statistics.fmean(times) < fastest.get(name, (math.inf, None))[0]:
            fastest[name] = statistics.fmean(times), program

    groups: Dict[str, Dict[str, List[Call]]] = {}
    for layer in plan.layers:
        for algorithm, some in layer.algorithms.items() if layer.group else ():
            groups.setdefault(str(layer.group), {}).setdefault(algorithm, []).extend(some)
    algorithms = {}
    for group, rivals in groups.items():
        tried = dict.fromkeys(decision.algorithms[group] for decision, _ in entrants)
        costs = {name: sum(fastest.get(_name(call), (0, None))[0] for call in rivals[name]) for name in tried}
        close = [name for name in tried if costs[name] <= _NOISE * min(costs.values())]
        algorithms[group] = min(close, key=lambda name: (_weight_bytes(plan, rivals[name]), costs[name]))

    tasks = {call.task for group, name in algorithms.items() for call in groups[group][name] if call.task}
    programs = {task: program for task in sorted(tasks) if (program := fastest[task][1])}
    return Decision(algorithms, programs)


def _name(call: Call) -> str:
    return call.task or call.function


def _weight_bytes(plan: Plan, calls: List[Call]) -> int:
    tensors = [plan.tensors[tensor] for tensor in {tensor for call in calls for tensor in call.inputs}]
    return sum(tensor.size for tensor in tensors if tensor.constant)
