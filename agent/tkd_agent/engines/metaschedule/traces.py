"""A schedule's trace as plain JSON, and as the steps that the student reads."""

from __future__ import annotations

import json
from typing import Any, List, Optional

from tkd_agent.engines.metaschedule.functions import saved
from tkd_core.ir.metaschedule.traces import translate
from tkd_core.ir.metaschedule.workloads import Workload, describe
from tkd_core.ir.schedule import Step


def workload_of(module: Any) -> Optional[Workload]:
    """Describes what a module computes, or returns None if it is not made of blocks with fixed sizes."""
    return describe("", saved(module))


def as_json(trace: Any, remove_postproc: bool = False) -> Any:
    """Returns a trace's instructions and decisions as plain lists and numbers."""
    return json.loads(json.dumps(trace.as_json(remove_postproc), default=lambda number: number.value))


def steps_of(schedule: Any, workload: Optional[Workload]) -> List[Step]:
    """Translates a schedule's trace to the Ansor steps that make the same loops."""
    instructions, decisions = as_json(schedule.trace)
    return translate(instructions, decisions, workload)
