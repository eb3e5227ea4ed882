"""The student as a cost model for `tune_tir` and `tune_relax`."""

from __future__ import annotations

import json
from functools import partial
from typing import Any, Dict, Optional, Sequence, Tuple

import numpy as np
import tvm
from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule
from tvm.s_tir.transform import RemoveWeightLayoutRewriteBlock

from tkd_agent.engines.common.devices import with_vectors_and_caches
from tkd_agent.engines.metaschedule.traces import steps_of, workload_of
from tkd_agent.predictor import Predictor
from tkd_agent.search.cost_model import StudentAdapter
from tkd_core.hardware.device import Device
from tkd_core.ir.metaschedule import device_of
from tkd_core.ir.metaschedule.workloads import Workload


@derived_object
class StudentModel(meta_schedule.cost_model.PyCostModel):
    """Scores MetaSchedule's candidates from their traces, without lowering them.

    tune_tir(function, target, work_dir, 64, cost_model=StudentModel())
    """

    def __init__(self, predictor: Optional[Predictor] = None) -> None:
        super().__init__()
        self._student = StudentAdapter(predictor)
        self._descriptions: Dict[Any, Tuple[Optional[Workload], Device]] = {}

    def update(self, context: Any, candidates: Any, results: Any) -> None:
        """Students learn on the host, not inside the search."""

    def predict(self, context: Any, candidates: Sequence[Any]) -> np.ndarray:
        """Returns each candidate's odds of being bred from. One that cannot be read counts as middling."""
        if context not in self._descriptions:
            device = device_of(json.loads(str(context.target)))
            device = device if device.kind == "gpu" else with_vectors_and_caches(device, context.target)
            self._descriptions[context] = workload_of(context.mod), device
        workload, device = self._descriptions[context]
        steps = [partial(steps_of, candidate.sch, workload) for candidate in candidates]
        odds = self._student.odds(steps, workload.computation if workload else None, device)
        return np.where(np.isnan(odds), 1.0, odds)


def quick_builder(**options: Any) -> Any:
    """MetaSchedule's LocalBuilder, less an import that takes each of its workers longer than its time limit."""

    def build(module: Any, target: Any, _: Any) -> Any:
        return tvm.tirx.build(RemoveWeightLayoutRewriteBlock(skip_tensor_rewrite=True)(module), target)

    return meta_schedule.builder.LocalBuilder(f_build=build, **options)
