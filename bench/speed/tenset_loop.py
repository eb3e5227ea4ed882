"""TKD's own loop, with TenSet-MLP in the student's place. TENSET_MLP names the ONNX file of `tenset_mlp.py`."""

from __future__ import annotations

import os
from functools import lru_cache
from pathlib import Path
from typing import Any, Sequence

import numpy as np

from other_model import tune_with
from tkd_agent.engines.protocol import Task
from tkd_agent.search.cost_model import CostModel
from tkd_core.hardware.device import Device
from tkd_core.records.program import Program
from tkd_core.system.sessions import open_session


def statement_features(task: Task, device: Device, programs: Sequence[Program]) -> np.ndarray:
    """[program, store statement, 164], padded. A program that cannot be lowered is all zeros."""
    from guarded import lowered_features
    from tkd_agent.engines.ansor.evolution import search_task
    from tkd_agent.engines.ansor.programs import read_state

    found = lowered_features(list(map(read_state, programs)), search_task(task, device))
    rows = max(map(len, found))
    return np.nan_to_num(np.array([np.pad(each, ((0, rows - len(each)), (0, 0))) for each in found], np.float32))


def _cost_models(out: Path) -> Any:
    from tkd_agent.engines.ansor.evolution import AnsorEvolution

    @lru_cache(maxsize=1)
    def session() -> Any:
        return open_session(Path(os.environ["TENSET_MLP"]).read_bytes(), threads=1, spin=False)

    def tenset_model(task: Task, device: Device) -> CostModel:
        def cost_model(programs: Sequence[Any]) -> np.ndarray:
            features = statement_features(task, device, list(map(AnsorEvolution(task, device).program, programs)))
            return np.where(features.any(axis=(1, 2)), session().run(None, {"features": features})[0], -100)

        return cost_model

    return tenset_model


if __name__ == "__main__":
    tune_with(_cost_models)
