"""TKD's own loop, with Ansor's XGBoost in the student's place. It takes the arguments of `tkd-agent tune`."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Sequence

import msgspec
import numpy as np

from other_model import tune_with
from tkd_agent.engines.protocol import Task
from tkd_agent.graph.plan import Plan
from tkd_agent.search.cost_model import CostModel
from tkd_core.hardware.device import Device
from tkd_core.jobs.results import RECORDS


def _cost_models(out: Path) -> Any:
    from tvm import auto_scheduler

    from tkd_agent.engines.ansor.evolution import AnsorEvolution, search_task
    from tkd_agent.engines.ansor.programs import read_state

    model = auto_scheduler.XGBModel(num_warmup_sample=1, adaptive_training=True)

    def xgboost_model(task: Task, device: Device) -> CostModel:
        if (out / RECORDS).exists():
            (cached,) = Path.cwd().glob("*.plan.json")
            for each in msgspec.json.decode(cached.read_bytes(), type=Plan).tasks.values():
                search_task(each, device)  # so that Ansor can find its graph by its key
            model.update(*auto_scheduler.RecordReader(str(out / RECORDS)).read_lines(skip_lines=len(model.inputs)))

        def cost_model(programs: Sequence[Any]) -> np.ndarray:
            if model.bst is None:
                return np.random.random(len(programs))
            states = [read_state(AnsorEvolution(task, device).program(steps)) for steps in programs]
            return 2 * np.log(np.maximum(model.predict(search_task(task, device), states), 1e-3))

        return cost_model

    return xgboost_model


if __name__ == "__main__":
    tune_with(_cost_models)
