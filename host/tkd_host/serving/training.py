"""The server's side of the trainer: a process, so that torch holds up no socket and takes no memory while idle."""

from __future__ import annotations

import os
import subprocess
import sys
from pathlib import Path
from typing import Optional

from tkd_core.errors import TkdError
from tkd_core.jobs.specs import AdaptJob
from tkd_host.serving.fleet import Fleet
from tkd_host.storage.job_store import JobStore, StoredJob

_IDLE_SECONDS, _RETRY_SECONDS = 120, 60
_CRASHES = 2  # in a row, before the jobs that wait for it fail


def waits_for_trainer(job: StoredJob) -> bool:
    """Say whether a job cannot begin without the trainer.

    Importing torch takes seconds of a core, which a job that needs no new student should not spend.
    """
    return isinstance(job.spec, AdaptJob) or bool(job.cost_model)


def gets_updates(job: StoredJob) -> bool:
    """Say whether a job gets new students unasked, as its measurements arrive."""
    return not isinstance(job.spec, AdaptJob) and job.spec.techniques.updates


class Training:
    """This starts the trainer's process when a job needs it, and ends it when none has for a while."""

    def __init__(self, folder: Path, job_store: JobStore, fleet: Fleet) -> None:
        self.idle_seconds = _IDLE_SECONDS  # for which a trainer that no job needs is kept for the next one
        self._folder, self._job_store, self._fleet = folder.resolve(), job_store, fleet
        self._process: Optional[subprocess.Popen[bytes]] = None
        self._needed = self._crashed = 0.0
        self._crashes = 0

    def look_after(self) -> None:
        """Start, restart or end the trainer, and fail the jobs that it has failed. The server calls this often."""
        fleet = self._fleet
        running = [job for job in fleet.jobs.values() if job.state == "running" and job.team]
        for job in filter(waits_for_trainer, running):
            if failure := self._job_store.training_result(job).failure:
                fleet.fail(job, failure.exit_code, failure.message)
        if self._process and (status := self._process.poll()) is not None:
            self.close()
            self._crashes = self._crashes + 1 if fleet.clock < self._crashed + 10 * _RETRY_SECONDS else 1
            self._crashed = fleet.clock
            for job in [job for job in running if job.id in fleet.jobs and self._crashes >= _CRASHES]:
                cause = f"the host's trainer ended with status {status}; see the host's log, and its memory limit"
                if waits_for_trainer(job):
                    fleet.fail(job, TkdError.exit_code, cause)
                else:
                    self._job_store.notify(job, cause, f"trainer of {job.id}")
        if any(map(self._needs_trainer, running)):
            self._needed = fleet.clock
            if not self._process and (self._crashes < _CRASHES or fleet.clock > self._crashed + _RETRY_SECONDS):
                self._process = subprocess.Popen(
                    [sys.executable, "-m", "tkd_host.serving.trainer", str(self._folder)],
                    stdin=subprocess.PIPE,  # it ends when that does
                    stdout=subprocess.DEVNULL,
                    cwd=self._folder,  # `-m` imports from the current folder, which may hold anything
                    env={**os.environ, "TORCHINDUCTOR_CACHE_DIR": str(self._folder)},  # or torch leaves one in TMPDIR
                    start_new_session=True,
                )
        elif fleet.clock > self._needed + self.idle_seconds:
            self.close()

    def _needs_trainer(self, job: StoredJob) -> bool:
        progress = self._fleet.progress(job)
        if progress and progress.closing:
            return False
        return bool(waits_for_trainer(job) or job.history or (job.records and gets_updates(job)))

    def close(self) -> None:
        """End the trainer, if it is running."""
        process, self._process = self._process, None
        if process:
            with process:
                process.kill()
