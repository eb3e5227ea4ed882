"""The paper's second phase: sample a pool, and in rounds let the filter pick what the device measures."""

from __future__ import annotations

import math
import time
from contextlib import contextmanager
from pathlib import Path
from typing import Dict, Iterator, List, Optional, Sequence, Set, Tuple

import numpy as np

from tkd_agent.jobs.link import Link, reported_batch
from tkd_agent.jobs.preparing import read_models, store_networks
from tkd_agent.jobs.profiler import Profiler
from tkd_agent.jobs.rounds import Rounds
from tkd_agent.jobs.testbeds import Testbed
from tkd_agent.jobs.testbeds.machine import Machine
from tkd_agent.jobs.testbeds.replay import Replay
from tkd_agent.predictor import Predictor
from tkd_agent.remote.pool import worker_pool
from tkd_agent.remote.session import Session
from tkd_core.costmodel.sampling import SAMPLERS, has_settled, pick_at_random
from tkd_core.errors import InputError
from tkd_core.ir.computation import operator_kind
from tkd_core.jobs.profile import Profile
from tkd_core.jobs.specs import AdaptJob, AdaptResult, Progress
from tkd_core.records.logs import Record, decode_records

ROUNDS = 3
_BATCH = 32  # programs measured between two reports
_LAST_TRAINING = 0.05  # of the time budget


def adapt(
    job: AdaptJob, files: Sequence[Path], history: Sequence[Record], link: Link, folder: Path
) -> Tuple[AdaptResult, bytes, Profile]:
    """Run an adapting job, and return its result, its last student's bundle and its profile.

    `files` are ONNX models, or the log to replay. `history` is what earlier runs of the job measured.
    """
    session = None if job.replay else link.builders()
    deadline = time.monotonic() + (job.seconds * (1 - _LAST_TRAINING) if job.seconds is not None else math.inf)
    link.progress(Progress("importing"))
    profiler = Profiler()
    with _testbed(job, files, history, link, session, folder, profiler) as testbed:
        result, student = adapt_on(testbed, job, history, link, deadline, profiler)
    info = Predictor(student).info
    if not info.tasks:
        raise InputError(f"{result.trials} measurements gave no student that beats random weights; raise --ratio")
    if testbed.device.name not in info.devices:
        unlearned = "no student won, so the result has not learned from this device's measurements; raise --ratio"
        link.progress(Progress("distilling", result.trials, notice=unlearned))
    return result, student, profiler.profile(job.names, testbed.device, len(history))


@contextmanager
def _testbed(
    job: AdaptJob,
    files: Sequence[Path],
    history: Sequence[Record],
    link: Link,
    session: Optional[Session],
    folder: Path,
    profiler: Profiler,
) -> Iterator[Testbed]:
    if job.replay:
        replay = Replay(decode_records(b"".join(map(Path.read_bytes, files))))
        link.begin(replay.device)
        yield replay
        return
    if files:
        networks = store_networks(job.names, read_models(job.names, files), job.shapes, folder)
    else:
        from tkd_agent.jobs.workloads import training_model

        networks = store_networks(["the training workloads"], [training_model()], job.shapes, folder)
    weight_bytes = sum(network.weight_bytes for network in networks)
    with worker_pool(session, folder, job.target, job.threads, link.stop, profiler, weight_bytes) as workers:
        link.begin(workers.device)
        yield Machine(workers, networks, history, job.seed)


def adapt_on(
    testbed: Testbed,
    job: AdaptJob,
    history: Sequence[Record],
    link: Link,
    deadline: float = math.inf,
    profiler: Optional[Profiler] = None,
) -> Tuple[AdaptResult, bytes]:
    """Measure the job's share of a testbed's pools in rounds, and return the result and the last student's bundle.

    Before each round the host trains a student on all that is measured so far, and its scores guide that round's picks.
    """
    profiler = profiler or Profiler()
    profiler.turn_to("sampling")
    link.progress(Progress("sampling"))
    pools = testbed.pools()
    link.offer([program for pool in pools for program in pool])
    rng, sampler = np.random.default_rng(job.seed), SAMPLERS[job.sampler]
    kinds = [operator_kind(pool[0].computation) if pool else "" for pool in pools]
    quotas = sampler.quotas(list(map(len, pools)), kinds, job.ratio, rng)
    measured = {(record.task, record.identity) for record in history if record.device.may_be(testbed.device)}
    chosen = [[n for n, record in enumerate(pool) if (record.task, record.identity) in measured] for pool in pools]
    budget, trials = sum(quotas), sum(map(len, chosen))
    if trials > budget:
        link.progress(Progress("sampling", notice=f"using all {trials} earlier measurements, which exceed --ratio"))
    students: Set[int] = set()
    rounds, ends_early = Rounds(testbed.device), job.transfer == "moses"
    predictions: List[Dict[int, np.ndarray]] = [{} for _ in pools]  # by student: the same one says nothing new

    def retrained() -> Tuple[bytes, Predictor]:
        profiler.turn_to("distilling")
        link.progress(Progress("distilling", trials))
        bundle = link.student(retrained=True)
        assert bundle, "a host always has a student"
        predictor = Predictor(bundle)
        students.add(_identity(predictor))
        return bundle, predictor

    for number in range(1, ROUNDS + 1):
        if time.monotonic() > deadline or trials >= sum(quotas):
            break
        predictor = None
        if ends_early or sampler.pick is not pick_at_random:
            _, predictor = retrained()
        profiler.turn_to("choosing")
        rounds.begin(predictor)
        picked: List[Record] = []
        for task, (pool, taken) in enumerate(zip(pools, chosen)):
            count = math.ceil(quotas[task] * number / ROUNDS) - len(taken)
            if count > 0:
                schedules = [program.schedule for program in pool]
                scores = predictor.score(schedules, testbed.device) if predictor else np.zeros(len(pool))
                predictions[task][_identity(predictor)] = scores
                if ends_early and has_settled(list(predictions[task].values())):
                    quotas[task] = len(taken)
                    continue
                picks = sampler.pick(scores, count, rng, taken)
                rounds.choose(scores, picks)
                taken += picks
                picked += [pool[pick] for pick in picks]
        del picked[max(sum(quotas) - trials, 0) :]  # an earlier run may have spent the budget on other tasks
        for start in range(0, len(picked), _BATCH):
            left = deadline - time.monotonic()
            phase = f"{'replaying, ' if job.replay else ''}round {number} of {ROUNDS}"
            link.progress(Progress(phase, trials, left if left < math.inf else None))
            profiler.turn_to("replaying" if job.replay else "building")
            with reported_batch(link) as batch:
                testbed.measure(picked[start : start + _BATCH], batch.append, deadline)
            rounds.measure(batch)
            trials += len(batch)
            profiler.mark(trials)

    if trials < 2:
        raise InputError("nothing was measured, so there is no student; give more --minutes")
    if trials < sum(quotas):
        link.progress(Progress("distilling", trials, notice="--minutes ran out before --ratio was reached"))
    elif sum(quotas) < budget:
        link.progress(Progress("distilling", trials, notice="some tasks' scores settled before --ratio was reached"))
    student, predictor = retrained()
    rounds.write(profiler)
    pool_size, comparison = sum(map(len, pools)), predictor.info.comparison
    return AdaptResult(len(pools), pool_size, trials, len(students), job.replay, comparison), student


def _identity(student: Optional[Predictor]) -> int:
    """Tell students apart by their check scores. One student's bundles differ, as its comparison is renewed."""
    return hash(tuple(student.info.check.scores)) if student and student.info.check else 0
