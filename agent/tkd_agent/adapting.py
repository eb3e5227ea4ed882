"""The paper's second phase: sample a pool, and in rounds let the filter pick what the device measures."""

from __future__ import annotations

import math
import time
from pathlib import Path
from typing import List, Sequence, Tuple

import numpy as np

from tkd_agent.engines import Engine, Task
from tkd_agent.link import Link, report_all
from tkd_agent.measuring import Measurer, Trial
from tkd_agent.predictor import Predictor
from tkd_agent.preparing import distinct_tasks, store_networks
from tkd_agent.workers.worker import CallFailed, Worker
from tkd_agent.workers.workshop import Workshop
from tkd_core.ansor_steps import parse_steps
from tkd_core.errors import InputError
from tkd_core.jobs import AdaptJob, AdaptResult, Progress
from tkd_core.records import Record, identity, program_steps
from tkd_core.sampling import SAMPLERS

POOL = 128  # programs a task
ROUNDS = 3
_BATCH = 32  # programs measured between two reports
_LAST_TRAINING = 0.05  # of the time budget


def sample_pools(workshop: Workshop, tasks: Sequence[Task], size: int, seed: int) -> List[List[str]]:
    def sample(builder: Worker, task: Task) -> List[str]:
        try:
            return builder.call(Engine.sample, task, workshop.device, size, seed, timeout=120)
        except CallFailed:
            return []  # one task that Ansor cannot sample takes nothing from the others

    return workshop.share_out(sample, tasks)


def adapt(
    job: AdaptJob, models: Sequence[bytes], history: Sequence[Record], link: Link, folder: Path
) -> Tuple[AdaptResult, bytes]:
    """Returns the last student too."""
    deadline = time.monotonic() + (job.seconds * (1 - _LAST_TRAINING) if job.seconds is not None else math.inf)
    link.progress(Progress("importing"))
    if models:
        networks = store_networks(job.names, models, job.shapes, folder)
    else:
        from tkd_agent.spread import spread_model

        networks = store_networks(["the built-in spread"], [spread_model()], job.shapes, folder)

    with Workshop(folder, job.target, job.threads, link.stop) as workshop:
        device = workshop.device
        link.begin(device)
        tasks = distinct_tasks(workshop, networks)
        if not tasks:
            raise InputError("the models have no task to learn from; give one with convolutions or matrix products")
        link.progress(Progress("sampling"))
        pools = sample_pools(workshop, tasks, POOL, job.seed)
        measured = {(r.task, r.identity) for r in history if r.device.target == device.target}
        chosen = [
            [n for n, program in enumerate(pool) if (task.key, identity(program)) in measured]
            for task, pool in zip(tasks, pools)
        ]
        trials = sum(map(len, chosen))
        measurer, rng, students = Measurer(workshop, history), np.random.default_rng(job.seed), set()

        def retrained() -> bytes:
            bundle = link.student(retrained=True)
            assert bundle, "a host always has a student"
            students.add(hash(bundle))
            return bundle

        for number in range(1, ROUNDS + 1):
            if time.monotonic() > deadline:
                break
            predictor = Predictor(retrained())
            picked: List[Trial] = []
            for task, pool, taken in zip(tasks, pools, chosen):
                schedules = [parse_steps(program_steps(program), task.computation) for program in pool]
                # One program alone ranks nothing.
                count = max(round(job.ratio * len(pool) * number / ROUNDS), 2) - len(taken)
                picks = SAMPLERS[job.sampler](predictor.score(schedules, device), max(count, 0), rng, taken)
                taken += picks
                picked += [(task, pool[pick]) for pick in picks]
            for start in range(0, len(picked), _BATCH):
                left = deadline - time.monotonic()
                link.progress(Progress(f"round {number} of {ROUNDS}", trials, left if left < math.inf else None))
                trials += len(report_all(link, measurer.measure(picked[start : start + _BATCH], deadline)))

    if trials < 2:
        raise InputError("nothing was measured, so there is no student; give more --minutes")
    late = "--minutes ran out before --ratio was reached" if time.monotonic() > deadline else None
    link.progress(Progress("distilling", trials, notice=late))
    student = retrained()
    return AdaptResult(len(tasks), sum(map(len, pools)), trials, len(students)), student
