"""The commands that need an agent, as functions."""

from __future__ import annotations

import shutil
import threading
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Callable, Iterator, List, Mapping, NamedTuple, Optional, Sequence, Tuple

from tkd_core.cli.console import stop_on_signals
from tkd_core.client import read_cost_model
from tkd_core.costmodel.metrics import pools
from tkd_core.errors import InputError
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
    less_spent,
    make_job,
    model_name,
    tuning_job,
)
from tkd_core.jobs.workspace import Workspace
from tkd_core.protocol import frames
from tkd_core.protocol.messages import JobResult
from tkd_core.records.logs import encode_records
from tkd_core.system.files import PathLike, Paths, path_list, refuse_overwriting
from tkd_host.commands.attendant import Attendant, wish_for
from tkd_host.commands.local import local_host
from tkd_host.data.logs import describe_paths, find_logs, folders_of, stream_records


def tune(
    network: PathLike,
    out: PathLike,
    *,
    minutes: Optional[float] = None,
    trials: Optional[int] = None,
    shapes: Optional[Shapes] = None,
    target: str = "cpu",
    threads: Optional[int] = None,
    model: Optional[PathLike] = None,
    host: Optional[str] = None,
    device: Optional[str] = None,
    key: Optional[PathLike] = None,
    seed: int = 0,
    without: Sequence[str] = (),
    alone: bool = False,
    dtype: Optional[str] = None,
    inputs: Optional[Mapping[str, PathLike]] = None,
    name: str = DEFAULT_NAME,
    tolerance: Optional[float] = None,
    outputs: Sequence[str] = (),
    fix: Optional[Fixed] = None,
    progress: Callable[[Progress], None] = lambda _: None,
) -> TuneResult:
    """Tune an ONNX model, and write its library, its records, its result and its report in the folder `out`."""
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
    with Workspace.for_tuning(Path(out), name) as workspace:
        where, read_files = _Where(host, device, key, alone), partial(tuning_files, network, inputs, outputs, fix)
        with _finished(job, read_files, model, workspace, where, progress) as (outcome, library):
            assert outcome.tuned
            return workspace.ship(outcome.tuned, library, outcome.account)


def adapt(
    networks: Paths,
    out: PathLike,
    *,
    teacher: Optional[PathLike] = None,
    replay: Optional[Paths] = None,
    ratio: float = 0.09,
    sampler: str = "tkd",
    transfer: str = "distill",
    minutes: Optional[float] = None,
    shapes: Optional[Shapes] = None,
    target: str = "cpu",
    threads: Optional[int] = None,
    host: Optional[str] = None,
    device: Optional[str] = None,
    key: Optional[PathLike] = None,
    seed: int = 0,
    progress: Callable[[Progress], None] = lambda _: None,
) -> AdaptResult:
    """Write a student for the agent's device, from the tasks of `networks`, or else of the built-in workloads.

    With `replay`, those logs stand in for the tasks and the device.
    """
    networks, logs = path_list(networks), path_list(replay or [])
    if logs and (networks or shapes or threads or host or device or target != "cpu"):
        raise InputError(
            "--replay takes its tasks and its device from the logs; "
            "leave out the models, --shape, --target, --threads, --host and --device"
        )
    job = make_job(
        AdaptJob,
        names=("the replayed logs",) if logs else tuple(map(model_name, networks)),
        shapes=shapes or {},
        target=target,
        threads=threads,
        seconds=budget_seconds(minutes),
        seed=seed,
        ratio=ratio,
        sampler=sampler,
        transfer=transfer,
        replay=bool(logs),
    )
    workspace, inputs = Workspace.for_adapting(Path(out)), [*networks, teacher, *(log.file for log in find_logs(logs))]
    for output in workspace.outputs:
        refuse_overwriting(output, inputs)
    if set(folders_of(logs)) & set(workspace.log.resolve().parents):
        raise InputError(f"{workspace.log} would become one of the replayed logs; choose an --out outside their folder")

    def read_files() -> List[bytes]:
        return [_pools_to_replay(logs, workspace)] if logs else list(map(read_network, networks))

    where = _Where(host, device, key)
    with workspace, _finished(job, read_files, teacher, workspace, where, progress) as (outcome, bundle):
        assert outcome.adapted
        return workspace.ship_student(outcome.adapted, bundle, outcome.account)


def _pools_to_replay(logs: Paths, workspace: Workspace) -> bytes:
    found = pools(stream_records(logs, one_source=True))
    if not found:
        raise InputError(f"{describe_paths(logs)}: no task has two measured programs; give logs of a tuning run")
    records = [record for pool in found for record in pool]
    if not {record.line for record in workspace.history} <= {record.line for record in records}:
        raise InputError(f"{workspace.log} holds measurements from other logs; move it away, or choose another --out")
    return encode_records(records)


@contextmanager
def _private_host(job: AnyJob, workspace: Workspace, stop: threading.Event) -> Iterator[str]:
    """A replay's host starts empty, so that it knows no latency but those in the job's own log."""
    if not (isinstance(job, AdaptJob) and job.replay):
        with local_host(workspace.state, stop) as address:
            yield address
        return
    state = workspace.state / "replay"
    shutil.rmtree(state, ignore_errors=True)  # a killed run's
    try:
        with local_host(state, stop) as address:
            yield address
    finally:
        shutil.rmtree(state, ignore_errors=True)


class _Where(NamedTuple):
    host: Optional[str]
    device: Optional[str]
    key: Optional[PathLike]
    alone: bool = False


@contextmanager
def _finished(
    job: AnyJob,
    read_files: Callable[[], List[bytes]],
    cost_model: Optional[PathLike],
    workspace: Workspace,
    where: _Where,
    progress: Callable[[Progress], None],
) -> Iterator[Tuple[JobResult, bytes]]:
    """The host keeps the library or the bundle until the caller has written it."""
    for option, given in (("--device", where.device), ("--key", where.key)):
        if given is not None and where.host is None:
            raise InputError(f"{option} is for a running host; add --host, or leave it out to use this machine")
    files, weights = read_files(), read_cost_model(cost_model)
    workspace.resume(job, files)
    with stop_on_signals() as stop:
        hosting = nullcontext(where.host) if where.host else _private_host(job, workspace, stop)
        with hosting as address, Attendant(address, where.key, workspace, stop, progress, not where.host) as attendant:
            # A private host's job cannot have gone on without its command, and the machine may have changed since.
            wish = ""
            if where.host:
                wish = wish_for(job, workspace.digest, frames.digest(weights), where.device, where.alone)
            if not attendant.rejoin(wish):
                attendant.submit(wish, less_spent(job, workspace.seconds), files, weights, where.device, where.alone)
            del files  # the agent may need that memory
            yield attendant.wait()
            attendant.release()
