"""`tkd-agent tune`, with another cost model in the student's place."""

from __future__ import annotations

import sys
from functools import partial
from pathlib import Path
from typing import Callable

import numpy as np

from tkd_agent import cli
from tkd_agent.engines.protocol import Task
from tkd_agent.measure import serve, worker
from tkd_agent.search.correction import Scored
from tkd_agent.search.cost_model import CostModel, Student
from tkd_core.hardware.device import Device

_WORKER = "--worker"


def _as_student(cost_model_of: Callable[[Task, Device], CostModel], path: str, task: Task, device: Device) -> Student:
    """It has no features to show, so nothing corrects it."""
    cost_model = cost_model_of(task, device)
    return lambda programs: Scored(np.zeros((len(programs), 0)), cost_model(programs))


def tune_with(cost_models: Callable[[Path], Callable[[Task, Device], CostModel]]) -> None:
    """Each worker runs the script again. `cost_models` gets --out there, and returns a task's cost model."""
    if sys.argv[1] == _WORKER:
        from guarded import guard_features
        from tkd_agent.search import cost_model

        guard_features()
        cost_model.student_at = partial(_as_student, cost_models(Path(sys.argv[2])))
        serve.main()
    out = Path(sys.argv[sys.argv.index("--out") + 1])
    worker.SERVE = [str(Path(sys.argv[0]).resolve()), _WORKER, str(out.resolve())]
    sys.exit(cli.main(["tune", "--without", "correction", *sys.argv[1:]]))
