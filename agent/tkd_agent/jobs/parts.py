"""A decided network as the report lists it: each task's time, arithmetic and the origin of its schedule."""

from __future__ import annotations

import math
from collections import Counter
from typing import Dict, List, Mapping

from tkd_agent.engines.protocol import Decision, Extraction, FixedKernel, Task
from tkd_agent.search.task_scheduler import TaskScheduler, kernels_of
from tkd_agent.search.task_state import TaskState
from tkd_core.jobs.profile import Part

_LONGEST = 120  # characters


def list_parts(
    extraction: Extraction, decision: Decision, scheduler: TaskScheduler, states: Mapping[str, TaskState]
) -> List[Part]:
    """Returns a part for each task and fixed kernel of the decided algorithms."""
    calls: Counter[str] = Counter()
    algorithms: Dict[str, str] = {}
    for group, rivals in extraction.groups.items():
        algorithm = next(algorithm for algorithm in rivals if algorithm.name == decision.algorithms[group])
        calls.update(dict(kernels_of(algorithm)))
        algorithms.update((key, algorithm.name) for key, _ in kernels_of(algorithm))

    def part(kernel: Task | FixedKernel) -> Part:
        key, name, operations, trials, origin = kernel.key, "fixed kernel", 0, 0, "fixed schedule"
        if isinstance(kernel, Task):
            name, operations, trials = kernel.name[:_LONGEST], kernel.operations, states[key].trials
            program = decision.programs.get(key)
            origin = states[key].origin(program) if program else "fixed schedule"
        shapes = ["x".join(map(str, each.shape)) for each in kernel.arguments]
        ms = 1e3 * calls[key] * scheduler.expected_seconds(key)
        return Part(
            name, f"{', '.join(shapes[:-1][:2])} to {shapes[-1]}"[:_LONGEST], algorithms[key], calls[key],
            ms if math.isfinite(ms) else 0.0, math.isfinite(ms) and scheduler.is_timed(key),
            float(calls[key] * operations), trials, origin,
        )  # fmt: skip

    kernels: List[Task | FixedKernel] = [*extraction.tasks, *extraction.fixed_kernels]
    return [part(kernel) for kernel in kernels if kernel.key in calls]
