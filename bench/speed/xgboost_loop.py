"""TKD's own loop, with Ansor's XGBoost in the student's place. It takes the arguments of `tkd-agent tune`."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any, Optional, Sequence

import msgspec
import numpy as np

from tkd_agent import cli
from tkd_agent.engines import Extraction, Task
from tkd_agent.workers import serve, worker
from tkd_core.device import Device
from tkd_core.results import RECORDS

_WORKER = "--worker"


def _serve(out: Path) -> None:
    from tvm import auto_scheduler

    from guarded import guard_features
    from tkd_agent.engines.ansor.cost_model import read_state
    from tkd_agent.engines.ansor.evolution import AnsorEvolution, search_task
    from tkd_agent.engines.shared import proposing

    guard_features()
    model = auto_scheduler.XGBModel(num_warmup_sample=1, adaptive_training=True)

    def xgboost_judge(task: Task, device: Device, student: Optional[str]) -> proposing.Judge:
        if (out / RECORDS).exists():
            (kept,) = Path.cwd().glob("*.extraction.json")
            for each in msgspec.json.decode(kept.read_bytes(), type=Extraction).tasks:
                search_task(each, device)  # so that Ansor can find its graph by its key
            model.update(*auto_scheduler.RecordReader(str(out / RECORDS)).read_lines(skip_lines=len(model.inputs)))

        def judge(programs: Sequence[Any]) -> np.ndarray:
            if model.bst is None or not programs:
                return np.random.random(len(programs))
            states = [read_state(AnsorEvolution(task, device).program(steps)) for steps in programs]
            return 2 * np.log(np.maximum(model.predict(search_task(task, device), states), 1e-3))

        return judge

    proposing.student_judge = xgboost_judge
    serve.main()


if __name__ == "__main__":
    if sys.argv[1] == _WORKER:
        _serve(Path(sys.argv[2]))
    worker.SERVE = [str(Path(__file__).resolve()), _WORKER, str(Path(sys.argv[sys.argv.index("--out") + 1]).resolve())]
    sys.exit(cli.main(["tune", *sys.argv[1:]]))
