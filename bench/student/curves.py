"""REPLAYS the search over measured pools, and plots the distance from each pool's best against trials.

It times nothing, and a stopped run resumes.
"""

from __future__ import annotations

import argparse
import hashlib
import io
import math
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from functools import lru_cache, partial
from pathlib import Path
from typing import Callable, Dict, Optional, Tuple

import numpy as np
import torch
from tqdm import tqdm

from guides import Chance, CorrectionAlone, Student, Trees, Updated
from replay import Guide, replay
from settings import GpuLogs, Setting, StoredPools, UnseenVectors
from tkd_core.system.files import write_file
from tkd_host.learning.model import CostModel
from tkd_host.learning.storage import read_model

GUIDES: Dict[str, Callable[[CostModel, int], Guide]] = {
    "Random scores": lambda student, seed: Chance(),
    "XGBoost": lambda student, seed: Trees(student.info, seed),
    "The correction alone": lambda student, seed: CorrectionAlone(student),
    "The student, uncorrected": lambda student, seed: Student(student, corrects=False),
    "The student": lambda student, seed: Student(student),
    "The student, with updates": Updated,
}
_NEAR = 1.03
_RESAMPLES = 2000

Curves = Dict[str, Dict[str, np.ndarray]]  # by device and guide, as [task, trial]


@lru_cache(maxsize=1)
def settings(records: Optional[Path], validation: bool, work: Path) -> Dict[str, Setting]:
    found: Dict[str, Setting] = {
        "Whole CPU": StoredPools("whole", validation),
        "One core, 128 bits": StoredPools("one-core", validation),
        "The same, unseen": UnseenVectors(validation, work),
    }
    return {**found, "K80": GpuLogs(records, validation, work)} if records else found


def train(given: argparse.Namespace, device: str) -> None:
    settings(given.records, given.validation, given.work)[device].student()


def distances(given: argparse.Namespace, arm: Tuple[str, str]) -> np.ndarray:
    """Gives one guide's [task, trial] logarithms on one device, as means over the seeds."""
    device, guide = arm
    setting = settings(given.records, given.validation, given.work)[device]
    student, spaces = read_model(setting.student()), setting.spaces
    inputs = hashlib.sha256(b"".join([setting.student().read_bytes(), *(each.latencies.tobytes() for each in spaces)]))
    path = given.work / f"{device}, {guide}, {given.seeds} x {given.trials}, {inputs.hexdigest()[:8]}.npy"
    if not path.exists():
        assert not any(student.info.knows(each.task.key, each.records[0].fingerprint) for each in spaces)
        jobs = [
            replay(spaces, setting.schedules, GUIDES[guide](student, n), given.trials, n) for n in range(given.seeds)
        ]
        np.save(content := io.BytesIO(), np.mean(jobs, axis=0))
        write_file(path, content.getvalue())
    return np.load(path)


def trials_needed(curves: np.ndarray) -> float:
    """Counts the trials after which the tasks' geometric mean is first near the best."""
    near = curves.mean(axis=0) <= math.log(_NEAR)
    return float(near.argmax() + 1) if near.any() else math.inf


def _with_range(curves: np.ndarray) -> str:
    """The tasks are few, so the range is that of eight in ten resamples of them."""
    resamples = np.random.default_rng(0).integers(len(curves), size=(_RESAMPLES, len(curves)))
    low, high = np.quantile([trials_needed(curves[tasks]) for tasks in resamples], [0.1, 0.9], method="nearest")
    count, low, high = (
        f"{n:.0f}" if n < math.inf else f">{curves.shape[1]}" for n in (trials_needed(curves), low, high)
    )
    return f"{count} ({low} to {high})"


def print_tables(results: Curves) -> None:
    def table(title: str, cell: Callable[[np.ndarray], str]) -> None:
        rows = [[guide, *(cell(arms[guide]) for arms in results.values())] for guide in GUIDES]
        print(*(f"| {' | '.join(row)} |" for row in ([title, *results], ["---"] * (len(results) + 1), *rows)), sep="\n")
        print()

    table(f"Trials to come within {_NEAR - 1:.0%}", _with_range)
    table("Behind, after 1, 3, 10 trials", lambda c: ", ".join(f"{x:.1%}" for x in np.expm1(c.mean(0)[[0, 2, 9]])))


def draw(results: Curves, path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    picture = Figure(figsize=(2.8 * len(results), 3.5), layout="constrained")
    panels = picture.subplots(1, len(results), sharey=True)
    for axes, (device, arms) in zip(panels, results.items()):
        for guide, curves in arms.items():
            axes.plot(np.arange(curves.shape[1]) + 1, 100 * np.expm1(curves.mean(axis=0)), label=guide)
        axes.axhline(100 * (_NEAR - 1), color="0.3", linestyle=":", linewidth=1)
        axes.set(xscale="log", ylim=(0, 20), title=f"{device}, {len(curves)} tasks")
        axes.set_xticks([1, 3, 10, 30], ["1", "3", "10", "30"])
        axes.minorticks_off()
    panels[0].set_ylabel("% slower than the pool's best")
    picture.supxlabel("trials of each task (replayed)", fontsize=10)
    picture.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "tkd"}):
        picture.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--records", type=Path, help="the folder of GPU logs that docs/shipped-models.md describes")
    add("--validation", action="store_true", help="replay the pools on which settings may be chosen")
    add("--seeds", type=int, default=16)
    add("--trials", type=int, default=66, help="of each task; at least 10")
    add("--work", type=Path, default=Path("build/student"), help="delete it after a change to the code")
    given = parser.parse_args()
    given.work /= "validation" if given.validation else "reported"
    given.work.mkdir(parents=True, exist_ok=True)

    devices = list(settings(given.records, given.validation, given.work))
    arms = [(device, guide) for device in devices for guide in GUIDES]
    os.environ["OMP_NUM_THREADS"] = "1"
    cores, spawn = len(os.sched_getaffinity(0)), multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(cores, spawn, torch.set_flush_denormal, (True,)) as pool:
        list(tqdm(pool.map(partial(train, given), devices), "students", len(devices)))
        found = dict(zip(arms, tqdm(pool.map(partial(distances, given), arms), "replays", len(arms))))
    results = {device: {guide: found[device, guide] for guide in GUIDES} for device in devices}
    print_tables(results)
    draw(results, given.work / "student.svg")


if __name__ == "__main__":
    main()
