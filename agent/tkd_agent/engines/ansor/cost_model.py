"""The student as a cost model for Ansor's SketchPolicy."""

from __future__ import annotations

from functools import partial
from typing import Any, Dict, List, Optional, Sequence, Tuple

import numpy as np
from tvm.auto_scheduler.cost_model.cost_model import PythonBasedModel

from tkd_agent.engines.ansor.describe import describe_computation, describe_device
from tkd_agent.engines.ansor.programs import write_program
from tkd_agent.predictor import Predictor
from tkd_agent.search.cost_model import StudentAdapter
from tkd_core.hardware.device import Device
from tkd_core.ir.computation import Computation
from tkd_core.system.garbage import without_collection


class StudentModel(PythonBasedModel):
    """Scores Ansor's candidates from their steps, without lowering them.

    policy = auto_scheduler.SketchPolicy(task, StudentModel())
    """

    def __init__(self, predictor: Optional[Predictor] = None) -> None:
        super().__init__()
        self._student = StudentAdapter(predictor)
        self._descriptions: Dict[Tuple[str, str], Tuple[Computation, Device]] = {}

    def update(self, inputs: Any, results: Any) -> None:
        """Students learn on the host, not inside the search."""

    @without_collection()
    def predict(self, task: Any, states: Sequence[Any]) -> np.ndarray:
        """Returns each state's odds of being bred from. One that cannot be read counts as invalid."""
        if not len(states):
            return np.zeros(0)
        heading = write_program(task, states[0]).heading
        key = heading.task, heading.target
        if key not in self._descriptions:
            device = describe_device(task.target, list(heading.hardware))
            self._descriptions[key] = describe_computation(task.compute_dag), device
        odds = self._student.odds([partial(_steps, task, state) for state in states], *self._descriptions[key])
        if np.isnan(odds).all():  # Ansor would sample for ever
            raise ValueError(f"the student can read none of the programs of {task.workload_key}")
        return np.where(np.isnan(odds), -np.inf, odds)


def _steps(task: Any, state: Any) -> List[List[Any]]:
    return write_program(task, state).steps
