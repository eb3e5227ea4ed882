"""The student as a cost model for Ansor's SketchPolicy."""

from __future__ import annotations

import json
from typing import Any, Dict, Optional, Sequence, Tuple

import numpy as np
from tvm import auto_scheduler
from tvm.auto_scheduler import _ffi_api
from tvm.auto_scheduler.cost_model.cost_model import PythonBasedModel

from tkd_agent.engines.ansor.describe import describe_computation, describe_device
from tkd_agent.predictor import Predictor
from tkd_agent.search.strategy import breeding_odds
from tkd_core.costmodel.bundle import SHIPPED_STUDENTS
from tkd_core.hardware.device import Device
from tkd_core.ir.ansor import parse_steps
from tkd_core.ir.computation import Computation
from tkd_core.records.logs import program_steps
from tkd_core.system.garbage import without_collection


def write_program(task: Any, state: Any) -> str:
    return str(_ffi_api.SerializeMeasureInput(auto_scheduler.MeasureInput(task, state)))


def read_state(program: str) -> Any:
    return _ffi_api.DeserializeMeasureInput(program).state


class StudentModel(PythonBasedModel):
    """Scores Ansor's candidates from their steps, without lowering them.

    policy = auto_scheduler.SketchPolicy(task, StudentModel())
    """

    def __init__(self, predictor: Optional[Predictor] = None) -> None:
        super().__init__()
        self.predictor = predictor or Predictor()
        self._shipped = predictor is None
        self._descriptions: Dict[Tuple[str, str], Tuple[Computation, Device]] = {}

    def update(self, inputs: Any, results: Any) -> None:
        """Students learn on the host, not inside the search."""

    @without_collection()
    def predict(self, task: Any, states: Sequence[Any]) -> np.ndarray:
        programs = [write_program(task, state) for state in states]
        if not programs:
            return np.zeros(0)
        computation, device = self._describe(task, programs[0])
        if self._shipped and self.predictor.info.kind != device.kind:
            self.predictor = Predictor(SHIPPED_STUDENTS[device.kind])
        schedules = {}
        for position, program in enumerate(programs):
            try:
                schedules[position] = parse_steps(program_steps(program), computation)
            except ValueError:
                continue
        if not schedules:  # Ansor would sample for ever
            raise ValueError(f"the student can read none of the programs of {task.workload_key}")
        scores = np.full(len(programs), -np.inf)
        scores[list(schedules)] = breeding_odds(self.predictor.score(list(schedules.values()), device))
        return scores

    def _describe(self, task: Any, program: str) -> Tuple[Computation, Device]:
        key, target, hardware = json.loads(program)[0][:3]
        if (key, target) not in self._descriptions:
            described = describe_computation(task.compute_dag), describe_device(task.target, hardware)
            self._descriptions[key, target] = described
        return self._descriptions[key, target]
