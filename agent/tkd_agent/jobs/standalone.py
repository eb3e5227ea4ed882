"""Working with no host: one fixed student, and records that go straight to a file."""

from __future__ import annotations

import shutil
import threading
from pathlib import Path
from typing import Callable, Mapping, Optional, Sequence

from tkd_agent.jobs.link import Link, WarmStart
from tkd_agent.jobs.preparing import write_given
from tkd_agent.jobs.tune import tune
from tkd_agent.predictor import Predictor
from tkd_agent.remote.session import Session
from tkd_core.cli.console import stop_on_signals
from tkd_core.costmodel.bundle import SHIPPED_STUDENTS
from tkd_core.hardware.device import Device, kind_of
from tkd_core.jobs.graphs import Fixed
from tkd_core.jobs.native import DEFAULT_NAME
from tkd_core.jobs.networks import tuning_files
from tkd_core.jobs.specs import Progress, Shapes, TuneResult, less_spent, tuning_job
from tkd_core.jobs.workspace import Workspace
from tkd_core.records.logs import Record
from tkd_core.system.files import PathLike, make_writable_folder, read_file


class StandaloneLink(Link):
    """The Link of a job with no host. It has one student throughout, and no warm start."""

    def __init__(
        self,
        bundle: Optional[bytes],
        report: Callable[[Sequence[Record]], None],
        progress: Callable[[Progress], None] = lambda _: None,
        stop: Optional[threading.Event] = None,
        session: Optional[Session] = None,
    ) -> None:
        self._bundle = bundle
        self._report = report
        self._progress = progress
        self.stop = stop or threading.Event()
        self._session = session

    def builders(self) -> Optional[Session]:
        return self._session

    def begin(self, device: Device) -> None:
        pass

    def warm_start(self, tasks: Sequence[str]) -> WarmStart:
        return WarmStart()

    def offer(self, pool: Sequence[Record]) -> None:
        pass

    def student(self, *, retrained: bool = False) -> Optional[bytes]:
        return self._bundle

    def report(self, records: Sequence[Record]) -> None:
        self._report(records)

    def progress(self, progress: Progress) -> None:
        self._progress(progress)


def tune_alone(
    network: PathLike,
    out: PathLike,
    *,
    minutes: Optional[float] = None,
    trials: Optional[int] = None,
    shapes: Optional[Shapes] = None,
    target: str = "cpu",
    threads: Optional[int] = None,
    model: Optional[PathLike] = None,
    seed: int = 0,
    without: Sequence[str] = (),
    dtype: Optional[str] = None,
    inputs: Optional[Mapping[str, PathLike]] = None,
    name: str = DEFAULT_NAME,
    tolerance: Optional[float] = None,
    outputs: Sequence[str] = (),
    fix: Optional[Fixed] = None,
    progress: Callable[[Progress], None] = lambda _: None,
) -> TuneResult:
    """Does what `tkd_host.tune` does, but `model` must be a bundle, and nothing retrains it."""
    job = tuning_job(
        network,
        minutes=minutes,
        trials=trials,
        shapes=shapes,
        target=target,
        threads=threads,
        seed=seed,
        without=without,
        dtype=dtype,
        inputs=inputs,
        name=name,
        tolerance=tolerance,
    )
    workspace, kind = Workspace.for_tuning(Path(out), job.name), kind_of(target)
    files, student = tuning_files(network, inputs, outputs, fix), model or SHIPPED_STUDENTS[kind]
    Predictor(student).info.require_kind(kind)
    with stop_on_signals() as stop, workspace:
        workspace.resume(job, files)
        link, folder = StandaloneLink(read_file(student), workspace.add, progress, stop), workspace.state / "work"
        make_writable_folder(folder)
        paths = write_given(files, folder)
        result = workspace.ship(*tune(less_spent(job, workspace.seconds), paths, workspace.history, link, folder))
        shutil.rmtree(folder)
    return result
