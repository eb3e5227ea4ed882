"""A host's client: it submits jobs, follows them, and collects what they made."""

from __future__ import annotations

import time
import uuid
from pathlib import Path
from typing import Callable, Dict, List, Mapping, Optional, Sequence, Union

from tkd_core.errors import InputError, Interrupted, TkdError, error_for
from tkd_core.jobs.graphs import Fixed
from tkd_core.jobs.native import DEFAULT_NAME
from tkd_core.jobs.networks import read_network, tuning_files
from tkd_core.jobs.specs import (
    AdaptJob,
    AdaptResult,
    AnyJob,
    Progress,
    Shapes,
    TuneResult,
    budget_seconds,
    make_job,
    model_name,
    tuning_job,
)
from tkd_core.jobs.workspace import Workspace
from tkd_core.protocol import DEFAULT_ADDRESS, frames
from tkd_core.protocol import messages as m
from tkd_core.protocol.connection import Connection, Unreachable
from tkd_core.protocol.frames import Refused
from tkd_core.protocol.keys import Key, read_key
from tkd_core.protocol.messages import HostStatus, JobStatus
from tkd_core.records.logs import Record, decode_records
from tkd_core.system.files import PathLike, Paths, path_list, read_file
from tkd_core.system.limits import COST_MODEL_BYTES

__all__ = ["Client", "HostStatus", "InputError", "Interrupted", "JobStatus", "Progress", "TkdError"]

_FOLLOW_SECONDS = 0.1


class Client:
    """A client talks to one host, from one thread. It raises InputError as it is made if no host answers.

    With `persist`, every later call waits while the host is away. `waiting` is called while a call waits, with whether
    the host is away, and may raise to give up.
    """

    def __init__(
        self,
        host: str = DEFAULT_ADDRESS,
        key: Union[PathLike, Key, None] = None,
        *,
        persist: bool = True,
        waiting: Callable[[bool], None] = lambda away: None,
    ) -> None:
        self._waiting = lambda: waiting(self._connection.away)
        key = key if key is None or isinstance(key, Key) else read_key(key)
        self._connection: Connection = Connection(host, key, self._waiting)
        try:
            self._connection.ask(m.Ping(), m.Welcome)
        except BaseException as error:
            self.close()
            if isinstance(error, Unreachable):
                remedy = "" if ";" in str(error) else "; start one with `tkd serve`, or correct --host"
                raise InputError(f"{error}{remedy}") from None
            raise
        self._connection.persist = persist

    def __enter__(self) -> Client:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the connection. The jobs go on."""
        self._connection.close()

    def tune(
        self,
        network: PathLike,
        *,
        minutes: Optional[float] = None,
        trials: Optional[int] = None,
        shapes: Optional[Shapes] = None,
        inputs: Optional[Mapping[str, PathLike]] = None,
        model: Optional[PathLike] = None,
        device: Optional[str] = None,
        alone: bool = False,
        target: str = "cpu",
        dtype: Optional[str] = None,
        threads: Optional[int] = None,
        seed: int = 0,
        name: str = DEFAULT_NAME,
        tolerance: Optional[float] = None,
        outputs: Sequence[str] = (),
        fix: Optional[Fixed] = None,
    ) -> str:
        """Queue a tuning job, and return its id."""
        spec = tuning_job(
            network, minutes=minutes, trials=trials, shapes=shapes, inputs=inputs,
            target=target, dtype=dtype, threads=threads, seed=seed, name=name, tolerance=tolerance,
        )  # fmt: skip
        files = tuning_files(network, inputs, outputs, fix)
        return self.submit(spec, files, cost_model=read_cost_model(model), device=device, alone=alone)

    def adapt(
        self,
        networks: Paths = (),
        *,
        minutes: Optional[float] = None,
        ratio: float = 0.09,
        sampler: str = "tkd",
        transfer: str = "distill",
        shapes: Optional[Shapes] = None,
        teacher: Optional[PathLike] = None,
        device: Optional[str] = None,
        target: str = "cpu",
        threads: Optional[int] = None,
        seed: int = 0,
    ) -> str:
        """Queue an adapting job, and return its id. Later jobs on that kind of board start from a distilled student."""
        paths = path_list(networks)
        spec = make_job(
            AdaptJob, names=list(map(model_name, paths)), shapes=shapes or {}, seconds=budget_seconds(minutes),
            ratio=ratio, sampler=sampler, transfer=transfer, target=target, threads=threads, seed=seed,
        )  # fmt: skip
        return self.submit(spec, list(map(read_network, paths)), cost_model=read_cost_model(teacher), device=device)

    def submit(
        self,
        spec: AnyJob,
        models: Sequence[bytes],
        *,
        job: Optional[str] = None,
        cost_model: bytes = b"",
        history: bytes = b"",
        device: Optional[str] = None,
        alone: bool = False,
        patient: bool = True,
    ) -> str:
        """Upload a job's files, queue it, and return its id. The keywords are the protocol's fields of `submit`."""
        chunks: Dict[str, memoryview] = {}

        def as_file(content: bytes) -> m.File:
            file, parts = frames.split(content)
            chunks.update(parts)
            return file

        files = list(map(as_file, models)), as_file(cost_model), as_file(history)
        request = m.Submit(job or uuid.uuid4().hex, spec, *files, device, alone, patient)
        return self._connection.ask_with_files(request, JobStatus, chunks).job

    def job(self, job: str) -> JobStatus:
        """Return how the job with this id stands."""
        return self._connection.ask(m.Follow(job), JobStatus)

    def cancel(self, job: str) -> JobStatus:
        """Stop a job, and return its status. It is `cancelling` until its boards have passed on what they measured."""
        return self._connection.ask(m.Cancel(job), JobStatus)

    def release(self, job: str) -> None:
        """Let the host delete an ended job's library or bundle."""
        self._connection.ask(m.Release(job), JobStatus)

    def status(self) -> HostStatus:
        """Return the host's boards, jobs and devices."""
        return self._connection.ask(m.Status(), HostStatus)

    def follow(
        self,
        job: str,
        progress: Callable[[Progress], None] = lambda _: None,
        report: Optional[Callable[[List[Record]], None]] = None,
        patient: bool = True,
    ) -> JobStatus:
        """Wait until the job has ended, however it does, and return its last status.

        `report` is given the job's new records as they come. While the host can do no work, as with a full disk, a
        `patient` caller gets a notice and waits, and any other gets a TkdError.
        """
        notices, records, shown, told = 0, 0, None, None
        while True:
            try:
                status = self.job(job)
                if report and status.records > records:
                    log, records = self._connection.records(job, records)
                    report(decode_records(log))
            except Refused as refusal:
                if refusal.code != "unavailable":
                    raise
                trouble: Optional[str] = str(refusal)
            else:
                for notice in status.notices[notices:]:
                    progress(Progress("", notice=notice))
                if status.state in m.ENDED:
                    return status
                if status.progress and status.progress != shown:
                    progress(status.progress)
                notices, shown, trouble = len(status.notices), status.progress, status.trouble
            if trouble and not patient:
                raise TkdError(trouble)
            if trouble and trouble != told:
                progress(Progress("", notice=f"the job waits, because {trouble}"))
            told = trouble
            self._waiting()
            time.sleep(_FOLLOW_SECONDS)

    def download(self, status: JobStatus) -> bytes:
        """Return the library or the bundle of an ended job, or raise the job's failure."""
        if status.outcome.failure:
            raise error_for(status.outcome.failure.exit_code, status.outcome.failure.message)
        if status.state != "done":
            raise TkdError(f"job {status.job} was cancelled; its measurements are kept")
        if not status.file:
            raise InputError(f"the result of job {status.job} was released; submit the job again")
        return self._connection.download(status.file)

    def collect(
        self, job: str, out: PathLike, progress: Callable[[Progress], None] = lambda _: None
    ) -> Union[TuneResult, AdaptResult]:
        """Wait for the job, and write what `tkd tune` or `tkd adapt` would have."""
        adapting = isinstance(self.job(job).spec, AdaptJob)
        with (Workspace.for_adapting if adapting else Workspace.for_tuning)(Path(out)) as workspace:
            status = self.follow(job, progress, workspace.add)
            content, result = self.download(status), status.outcome.tuned or status.outcome.adapted
            assert result
            if isinstance(result, TuneResult):
                return workspace.ship(result, content, status.outcome.account, status.seconds)
            return workspace.ship_student(result, content, status.outcome.account)


def read_cost_model(path: Optional[PathLike]) -> bytes:
    """Return the content of a `--model` or `--teacher` file, or no bytes if none was given."""
    content = b"" if path is None else read_file(path, COST_MODEL_BYTES)
    if path is not None and not content:
        raise InputError(f"{path} is empty; give a cost model from `tkd train` or `tkd adapt`")
    return content
