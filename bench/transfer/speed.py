"""What each model costs a board: programs scored a second on one core, in ONNX Runtime."""

from __future__ import annotations

import statistics
import time
from typing import Callable, Dict, List, NamedTuple, Sequence

from cells import MODELS, TARGETS, Ablation
from tkd_agent.predictor import Predictor
from tkd_core.costmodel.metrics import pools
from tkd_core.ir.ansor import parse_steps
from tkd_core.records.logs import Record
from tkd_core.system import lock
from tkd_core.system.garbage import without_collection
from tkd_host.data.logs import stream_records
from tkd_host.learning.model import CostModel
from tkd_host.learning.storage import to_bundle
from tkd_host.learning.transfer import cut_down, new_model

_TURNS = 5


class Speed(NamedTuple):
    """These figures say what one model costs a board."""

    parameters: int
    programs: float  # a second, from their steps


def _scorer(model: CostModel, pool: Sequence[Record]) -> Callable[[], object]:
    predictor, device = Predictor(to_bundle(model)), pool[0].device
    return lambda: predictor.score([parse_steps(record.steps, record.computation) for record in pool], device)


def measure_speeds(ablation: Ablation, names: Sequence[str]) -> Dict[str, Speed]:
    """Time each model's student, in turns on the same programs. Weights do not change the speed."""
    pool = [record for each in pools(stream_records(ablation.logs(TARGETS[0], [0])[:2])) for record in each]
    students = {name: cut_down(new_model(MODELS[name], "gpu", seed=0)) for name in names}
    scorers = {name: _scorer(student, pool) for name, student in students.items()}
    rates: Dict[str, List[float]] = {name: [] for name in names}
    with lock.timing(), without_collection():
        for _ in range(_TURNS):
            for name, score in scorers.items():
                start = time.perf_counter()
                score()
                rates[name].append(len(pool) / (time.perf_counter() - start))
    return {
        name: Speed(sum(weight.numel() for weight in student.parameters()), statistics.median(rates[name]))
        for name, student in students.items()
    }
