"""A decided network as the report lists it: each task's time, arithmetic and the origin of its schedule."""

from __future__ import annotations

import math
from collections import Counter
from typing import Dict, List, Mapping

from tkd_agent.engines.protocol import Decision, Extraction, Fixture, Task
from tkd_agent.search.task_scheduler import Outlook, kernels_of
from tkd_agent.search.task_state import TaskState
from tkd_core.jobs.profile import Part

_LONGEST = 120  # characters


def list_parts(
    extraction: Extraction, decision: Decision, outlook: Outlook, states: Mapping[str, TaskState]
) -> List[Part]:
    calls: Counter[str] = Counter()
    ways: Dict[str, str] = {}
    for choice, rivals in extraction.choices.items():
        way = next(way for way in rivals if way.name == decision.ways[choice])
        calls.update(dict(kernels_of(way)))
        ways.update((key, way.name) for key, _ in kernels_of(way))

    def part(kernel: Task | Fixture) -> Part:
        key, name, operations, trials, origin = kernel.key, "fixed kernel", 0, 0, "fixed schedule"
        if isinstance(kernel, Task):
            name, operations, trials = kernel.name[:_LONGEST], kernel.operations, states[key].trials
            program = decision.programs.get(key)
            origin = states[key].origin(program) if program else "fixed schedule"
        shapes = ["x".join(map(str, each.shape)) for each in kernel.arguments]
        ms = 1e3 * calls[key] * outlook.expected_seconds(key)
        return Part(
            name, f"{', '.join(shapes[:-1][:2])} to {shapes[-1]}"[:_LONGEST], ways[key], calls[key],
            ms if math.isfinite(ms) else 0.0, math.isfinite(ms) and outlook.is_timed(key),
            float(calls[key] * operations), trials, origin,
        )  # fmt: skip

    kernels: List[Task | Fixture] = [*extraction.tasks, *extraction.fixtures]
    return [part(kernel) for kernel in kernels if kernel.key in calls]
