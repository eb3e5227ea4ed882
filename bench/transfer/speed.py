"""What each model costs a board: programs scored a second on one core, in ONNX Runtime."""

from __future__ import annotations

import statistics
import time
from typing import Callable, Dict, List, NamedTuple, Sequence, Tuple

from cells import MODELS, TARGETS, Ablation
from tkd_agent.predictor import Predictor
from tkd_core.costmodel.bundle import INPUT
from tkd_core.costmodel.metrics import pools
from tkd_core.ir.ansor import parse_steps
from tkd_core.records.logs import Record
from tkd_core.system import lock
from tkd_core.system.garbage import without_collection
from tkd_core.system.sessions import open_session
from tkd_host.data.logs import stream_records
from tkd_host.learning.model import CostModel
from tkd_host.learning.storage import to_bundle
from tkd_host.learning.transfer import cut_down, new_model

_TURNS = 5


class Speed(NamedTuple):
    """These figures say what one model costs a board."""

    parameters: int
    whole: float  # programs a second, from their steps
    network: float  # the same, from their features


def _scorers(model: CostModel, pool: Sequence[Record]) -> Tuple[Callable[[], object], Callable[[], object]]:
    bundle, device = to_bundle(model), pool[0].device
    predictor, session = Predictor(bundle), open_session(bundle, threads=1, spin=False)
    features = model.info.featurize([record.schedule for record in pool], device)
    return (
        lambda: predictor.score([parse_steps(record.steps, record.computation) for record in pool], device),
        lambda: session.run(None, {INPUT: features}),
    )


def measure_speeds(ablation: Ablation, names: Sequence[str]) -> Dict[Tuple[str, str], Speed]:
    """Time each model's teacher and student, in turns on the same programs. Weights do not change the speed."""
    pool = [record for each in pools(stream_records(ablation.logs("tiles", TARGETS[0], [0])[:2])) for record in each]
    teachers = {name: new_model(MODELS[name], "gpu", seed=0) for name in names}
    models = {(name, "teacher"): teacher for name, teacher in teachers.items()}
    models |= {(name, "student"): cut_down(teacher) for name, teacher in teachers.items()}
    scorers = {key: _scorers(model, pool) for key, model in models.items()}
    rates: Dict[Callable[[], object], List[float]] = {score: [] for pair in scorers.values() for score in pair}
    with lock.timing(), without_collection():
        for _ in range(_TURNS):
            for score, samples in rates.items():
                start = time.perf_counter()
                score()
                samples.append(len(pool) / (time.perf_counter() - start))
    return {
        key: Speed(sum(p.numel() for p in model.parameters()), *(statistics.median(rates[s]) for s in scorers[key]))
        for key, model in models.items()
    }
