"""ESTIMATES how near the GPU's search comes to the best program in a public log. It times nothing.

The logs hold few of the programs that the search proposes. So each task has a judge: a model that is fitted to that
task's own measurements on that device, and that the search never sees. Its prior has learned that device's other
tasks. The student and the schedule database know only other tasks on the other two devices.
It needs the Ansor engine, and resumes from --work.
"""

from __future__ import annotations

import json
import math
from pathlib import Path
from typing import Any, Callable, Dict, List, Optional, Sequence, Tuple

import numpy as np
import torch
import tvm
import xgboost
from tqdm import tqdm
from tvm import auto_scheduler, te, topi

import logs
import tkd_host
from gpu_schedules import database, measured, space_of
from tkd_agent.engines.ansor.describe import describe_computation
from tkd_agent.engines.ansor.evolution import AnsorEvolution
from tkd_agent.engines.protocol import SearchRequest, Task
from tkd_agent.search.cost_model import student_at
from tkd_agent.search.database import ScheduleDatabase
from tkd_agent.search.guide import search_round
from tkd_agent.search.spaces.gpu.space import UntiledGpuSpace
from tkd_core.features import gpu_tiles
from tkd_core.ir.ansor import parse_steps
from tkd_core.ir.computation import Computation, Operation
from tkd_core.records.logs import Record
from tkd_core.records.program import Program
from tkd_core.system.files import write_file
from tkd_host.learning.model import CostModel
from tkd_host.learning.storage import read_model

PICKS = 16
_PARTS, _TREES = 3, 120

_Picks = Tuple[List[Program], Computation]


class Judge:
    """Predicts the logarithm of a program's latency over the log's best, from the student's features.

    Trees learn the task's measurements. With a `prior`, they learn only how those differ from it.
    """

    def __init__(self, records: List[Record], prior: Optional[CostModel]) -> None:
        self._device, self._prior = records[0].device, prior
        self._x, self._guesses = self._features([record.schedule for record in records])
        latencies = np.array([record.latency for record in records])
        self._y = np.log(latencies / latencies.min())
        self._threads = np.array([record.schedule.kernels[0].threads for record in records])
        self._predict = self._fit(np.ones(len(records), bool))

    def _features(self, schedules: Sequence[Any]) -> Tuple[np.ndarray, np.ndarray]:
        features = gpu_tiles.extract(schedules, self._device)
        return features[:, 0], -self._prior.score(features) / 2 if self._prior else np.zeros(len(features))

    def _fit(self, chosen: np.ndarray) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
        settings = {"eta": 0.1, "max_depth": 5, "colsample_bynode": 0.2, "subsample": 0.8, "max_bin": 32, "nthread": 1}
        left = (self._y - self._guesses)[chosen]
        trees = xgboost.train(
            {**settings, "base_score": np.median(left)}, xgboost.DMatrix(self._x[chosen], left), _TREES
        )
        return lambda x, guesses: trees.inplace_predict(x) + guesses

    def __call__(self, programs: Sequence[Program], computation: Computation) -> List[float]:
        """No program gets credit for beating the log's best, since nothing measured could show that it does."""
        features = self._features([parse_steps(program.steps, computation) for program in programs])
        return [max(float(each), 0) for each in self._predict(*features)]

    def _held_out(self, parts: np.ndarray) -> np.ndarray:
        predicted = np.zeros(len(self._y))
        for held in (parts == part for part in np.unique(parts)):
            predicted[held] = self._fit(~held)(self._x[held], self._guesses[held])
        return predicted

    def errors(self) -> Dict[str, float]:
        """A log is full of near copies, so a program is new to a judge only if it has seen none of that block size."""
        rng = np.random.default_rng(0)
        at_random = self._held_out(rng.integers(_PARTS, size=len(self._y)))
        by_threads = self._held_out(np.unique(self._threads, return_inverse=True)[1] % _PARTS)
        return {
            "The judge's median error, on programs held out at random": float(np.median(abs(at_random - self._y))),
            "The same, on programs of a block size that it has not seen": float(np.median(abs(by_threads - self._y))),
            "The log's own best program, judged in that way": float(by_threads[self._y.argmin()]),
        }


def in_tvm(name: str, main: Operation) -> Task:
    """Rebuilds a log's task for Ansor's evolution, with its image already padded."""
    first, second = (te.placeholder(read.shape) for read in main.reads)
    stride = int(main.reads[0].indices[-1][0][1]) if main.reads[0].indices[-1] else 1
    if name.startswith("matmul"):
        result = topi.nn.matmul(first, second)
    elif name.startswith("depthwise"):
        channels, *window = main.reads[1].shape
        second = te.placeholder((channels, 1, *window))
        result = topi.nn.depthwise_conv2d_nchw(first, second, stride, 0, 1)
    else:
        result = topi.nn.conv2d_nchw(first, second, stride, 0, 1)
    dag = auto_scheduler.ComputeDAG([first, second, result])
    assert tuple(map(int, result.shape)) == main.spatial, name
    return Task(json.dumps([name]), name, describe_computation(dag), (), False, 1, tvm.ir.save_json(dag.tensors))


def trained(learned: List[Path], out: Path, teacher: Optional[Path] = None) -> Path:
    """Trains a teacher, or its student, by the shipped models' recipe."""
    if not out.exists():
        named = [f"{file.parent.name}={file}" for file in learned]
        tkd_host.train(named, out, teacher=teacher, cache=out.parents[1] / "cache")
    return out


def picks(name: str, records: List[Record], student: Path, schedules: List[Record]) -> Dict[str, _Picks]:
    """Returns what each way of choosing would measure first. None of them is told any latency."""
    device, space, rng = records[0].device, space_of(records[0]), np.random.default_rng(0)
    task = in_tvm(name, space.tilings.main)
    evolution = AnsorEvolution(task, device)
    guide, requests = student_at(str(student), task, device), (SearchRequest(wanted=PICKS, seed=n) for n in range(32))
    rounds = (search_round(UntiledGpuSpace(), evolution, guide, request) for request in requests)
    evolved = next(proposal for proposal in rounds if proposal.best)  # a round may find nothing that can launch

    tiled = Task(task.key, name, space.tilings.computation, (), True, 1, "")
    request = SearchRequest(
        sources=ScheduleDatabase(device, shipped=schedules).sources(tiled), descend=True, wanted=PICKS
    )
    proposed = search_round(space, evolution, student_at(str(student), tiled, device), request)
    drawn = [evolution.program(space.write(space.draw(rng))) for _ in range(PICKS)]
    return {
        "Tilings": ([each.program for each in proposed.best[:PICKS]], tiled.computation),
        "Evolution": ([each.program for each in evolved.best[:PICKS]], task.computation),
        "Random tilings": (drawn, tiled.computation),
        "Ansor's random programs": ([record.program for record in records[:PICKS]], records[0].computation or ()),
    }


def estimate(chosen: Dict[str, _Picks], judge: Judge) -> Dict[str, float]:
    """Every figure is the logarithm of a ratio. Of random programs, any is as likely as another to come first."""
    figures = {}
    for way, (programs, computation) in chosen.items():
        judged = judge(programs, computation)
        figures[f"{way}: the first pick"] = float(np.mean(judged)) if "andom" in way else judged[0]
        figures[f"{way}: the best of {PICKS}"] = min(judged)
    return {**figures, **judge.errors()}


def main() -> None:
    parser = logs.parser(__doc__)
    parser.add_argument("--work", type=Path, default=Path("build/gpu-estimates"), help="delete it to start again")
    given = parser.parse_args()
    (work := given.work / f"fold-{given.fold}").mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    results: Dict[str, List[List[Dict[str, float]]]] = {gpu: [] for gpu in logs.GPUS}  # by task, then by judge
    for gpu, tasks in results.items():
        learned = logs.files(given.records, [other for other in logs.GPUS if other != gpu], range(given.fold))
        student = trained(learned, work / f"{gpu}.onnx", trained(learned, work / f"{gpu}.safetensors"))
        own = logs.files(given.records, [gpu], range(given.fold))
        prior, schedules = read_model(trained(own, work / f"{gpu}-prior.safetensors")), database(learned)
        for file in tqdm(logs.files(given.records, [gpu], [given.fold]), gpu, leave=False, disable=None):
            name = file.name.partition(".")[0]
            stored = work / f"{gpu}-{name}.json"
            if not stored.exists() and (records := measured(file)):
                chosen = picks(name, records, student, schedules)
                write_file(stored, json.dumps([estimate(chosen, Judge(records, p)) for p in (prior, None)]).encode())
            tasks += [json.loads(stored.read_text())] if stored.exists() else []
    for judge, title in enumerate(("A judge with a prior", "A judge with the task's measurements alone")):
        print(f"\n| {title} | {' | '.join(f'{gpu}, {len(tasks)} tasks' for gpu, tasks in results.items())} |")
        for row in results[logs.GPUS[0]][0][judge]:
            means = (math.exp(np.mean([task[judge][row] for task in tasks])) for tasks in results.values())
            print(f"| {row} | {' | '.join(f'{mean:.2f}' for mean in means)} |")


if __name__ == "__main__":
    main()
