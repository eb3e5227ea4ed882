"""The trainer's process. It finds its work in the host's store, and leaves its students there."""

from __future__ import annotations

import logging
import math
import os
import sys
import threading
import time
from pathlib import Path
from typing import TYPE_CHECKING, Dict, Optional

from tkd_core.errors import Interrupted, TkdError, gist
from tkd_core.jobs.specs import TuneJob
from tkd_core.protocol import messages as m
from tkd_core.records.logs import decode_records
from tkd_core.system import lock
from tkd_host.serving.training import gets_updates, waits_for_trainer
from tkd_host.storage.chunks import Chunks
from tkd_host.storage.job_store import JobStore, StoredJob, TrainingResult
from tkd_host.storage.store import Store

if TYPE_CHECKING:
    from tkd_host.learning.distiller import Distiller

TIME_SHARE = 0.1  # of a job's time: the agent may be on this machine, and cannot time while the host trains
_TUNING_RECORDS, _ADAPTING_RECORDS = 4000, 40_000  # the newest, that a student learns from
_FEWEST_RECORDS = 32  # of a job, before it is worth the seconds that loading torch takes from the agent
_AT_ONCE = 500  # records in a transaction, which the server waits for
_TOO_FEW = "there are too few measurements yet to test a new one on"

_log = logging.getLogger(__name__)


class _JobTrainer:
    """This decides when one job gets a new student, and passes that job's files between store and distiller."""

    def __init__(self, store: Store, job_store: JobStore, chunks: Chunks) -> None:
        self._store, self._job_store, self._chunks = store, job_store, chunks
        self._distiller: Optional[Distiller] = None
        self._has_history = self._has_studied = self.failed = False
        # The job's records at the last training run. The store may hold others from before its first.
        self._learned = -1
        self._spent = self._last_cost = 0.0

    def attend(self, job: StoredJob) -> None:
        """Do what the job needs now, if anything: store its history, send its first student, or train a new one."""
        if not self._has_history:
            history = decode_records(self._chunks.read(job.history))
            for start in range(0, len(history), _AT_ONCE):
                self._store.add(history[start : start + _AT_ONCE])
            self._has_history = True
        if waits_for_trainer(job):
            _load_torch()
        if job.device is None:
            return
        sent = self._job_store.training_result(job).student
        wanted = job.want != (sent.answers if sent else "")
        if sent is None and waits_for_trainer(job):
            self._send(job, "")
        elif wanted or (job.records > max(self._learned, 0) and self._is_due(job)):
            won = job.records > self._learned and self._learn(job)
            if won or wanted:
                student = self._send(job, job.want)
                if isinstance(job.spec, TuneJob) and won and not job.cost_model:
                    self._store.promote(job.device, student, adapted=False)

    def _send(self, job: StoredJob, answers: str) -> m.File:
        file = self._chunks.write(self._open(job).bundle)
        self._job_store.save_training_result(job, TrainingResult(m.Student(file, answers)))
        return file

    def _is_due(self, job: StoredJob) -> bool:
        has_news = gets_updates(job) and job.records >= _FEWEST_RECORDS
        return has_news and self._spent + self._last_cost <= TIME_SHARE * job.seconds

    def _open(self, job: StoredJob) -> Distiller:
        if self._distiller is None:
            assert job.device
            _load_torch()
            from tkd_host.learning.distiller import Distiller
            from tkd_host.learning.storage import load_model

            tuning, sent = isinstance(job.spec, TuneJob), self._job_store.training_result(job).student
            given = job.cost_model or (self._store.students(job.device).adapted if tuning else [])
            holder = (sent.file if sent else job.first_student) if tuning else []
            with lock.working():
                name = "the --model file" if tuning else "the --teacher file"
                self._distiller = Distiller(
                    job.spec, load_model(self._chunks.read(given), name) if given else None, job.device.kind
                )
                if holder:
                    self._distiller.promote(load_model(self._chunks.read(holder), "the last student"))
        return self._distiller

    def _learn(self, job: StoredJob) -> bool:
        assert job.device
        distiller, tuning = self._open(job), isinstance(job.spec, TuneJob)
        # A job that waits for its student gets a whole one.
        allowance = TIME_SHARE * job.spec.seconds - self._spent if tuning and job.spec.seconds else math.inf
        won: Optional[bool] = False
        with lock.working():
            start = time.monotonic()

            def proceed(_: float) -> bool:
                latest = self._job_store.job(job.id)
                if latest is None or latest.state != "running":
                    raise Interrupted
                return time.monotonic() - start < allowance

            try:
                if job.pool and not self._has_studied:
                    self._has_studied = True
                    distiller.study(decode_records(self._chunks.read(job.pool)), proceed)
                records = self._store.newest(job.device, _TUNING_RECORDS if tuning else _ADAPTING_RECORDS)
                won = distiller.learn(records, proceed)
                if not tuning and records and not won:
                    self._keep(
                        job, "the new one did not beat it on held-back measurements" if won is False else _TOO_FEW
                    )
            except Interrupted:
                raise
            except TkdError as error:
                self._keep(job, str(error))
        self._learned, self._last_cost = job.records, time.monotonic() - start
        self._spent += self._last_cost
        return bool(won)

    def _keep(self, job: StoredJob, why: str) -> None:
        self._job_store.notify(job, f"the last student is kept: {why}")


def _load_torch() -> None:
    if "torch" not in sys.modules:
        with lock.working():
            import torch

            torch.set_num_threads(1)  # the agent's builders have the other cores
            torch.optim.AdamW([torch.zeros(1)])  # the first takes seconds to import, which is not an update's cost


def _attend(trainer: _JobTrainer, job: StoredJob, job_store: JobStore) -> None:
    try:
        trainer.attend(job)
    except Interrupted:
        pass
    except Exception as error:  # the trainer outlives any job
        failure = error if isinstance(error, TkdError) else TkdError(f"the host failed: {gist(error)}")
        if failure is not error:
            _log.exception("training for job %s failed", job.id)
        trainer.failed = True
        if waits_for_trainer(job):
            job_store.save_training_result(
                job, TrainingResult(failure=m.Failure(failure.exit_code, str(failure)[:4000]))
            )
        else:
            job_store.notify(job, f"the last student is kept: {failure}")


def main(folder: Path) -> None:
    """Attend to the running jobs of the host whose state is in `folder`, until the server closes standard input."""

    def follow_server() -> None:
        os.read(0, 1)
        os._exit(0)

    threading.Thread(target=follow_server, daemon=True).start()
    store, chunks = Store(folder / "host.sqlite"), Chunks(folder / "chunks")
    job_store = JobStore(store.database)
    trainers: Dict[str, _JobTrainer] = {}
    while True:
        running = [job.id for job in job_store.open_jobs() if job.state == "running"]
        trainers = {name: trainers.get(name) or _JobTrainer(store, job_store, chunks) for name in running}
        for name, trainer in trainers.items():
            # Read afresh, since the last job's training took its time.
            if not trainer.failed and (job := job_store.job(name)):
                _attend(trainer, job, job_store)
        time.sleep(0.05 + 0.005 * len(trainers))


if __name__ == "__main__":
    try:
        main(Path(sys.argv[1]))
    except TkdError as error:  # such as for a folder that was deleted
        sys.exit(f"the trainer ends: {error}")
