"""The commands that need an agent, as functions."""

from __future__ import annotations

import threading
from contextlib import contextmanager, nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Callable, Iterator, Optional, Sequence, Tuple, Union

from tkd_core.client import run_job
from tkd_core.console import stop_on_signals
from tkd_core.errors import InputError
from tkd_core.files import PathLike, Paths, path_list, read_file, refuse_overwriting, write_file
from tkd_core.jobs import (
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
from tkd_core.metrics import pools
from tkd_core.records import encode_records
from tkd_core.workspace import Workspace
from tkd_host.local import local_host
from tkd_host.logs import describe_paths, find_logs, folders_of, stream_records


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
    seed: int = 0,
    without: Sequence[str] = (),
    progress: Callable[[Progress], None] = lambda _: None,
) -> TuneResult:
    """Tune an ONNX model, and write model.so, records.json and result.json in the folder `out`."""
    job = tuning_job(
        network,
        minutes=minutes,
        trials=trials,
        shapes=shapes,
        target=target,
        threads=threads,
        seed=seed,
        without=without,
    )
    with Workspace.for_tuning(Path(out)) as workspace:
        result, library = _run(job, [read_file(network)], model, workspace, host, device, progress)
        assert isinstance(result, TuneResult)
        return workspace.ship(result, library)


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
    seed: int = 0,
    progress: Callable[[Progress], None] = lambda _: None,
) -> AdaptResult:
    """Write a student for the agent's device, from the tasks of `networks`, or else of a built-in spread.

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
    for output in (out, workspace.log):
        refuse_overwriting(output, inputs)
    if set(folders_of(logs)) & set(workspace.log.resolve().parents):
        raise InputError(f"{workspace.log} would become one of the replayed logs; choose an --out outside their folder")
    with workspace:
        files = [_pools_to_replay(logs, workspace)] if logs else list(map(read_file, networks))
        result, bundle = _run(job, files, teacher, workspace, host, device, progress)
        assert isinstance(result, AdaptResult)
        write_file(Path(out), bundle)
    return result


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
    replay = isinstance(job, AdaptJob) and job.replay
    folder = TemporaryDirectory() if replay else nullcontext(str(workspace.state))
    with folder as state, local_host(Path(state), stop) as address:
        yield address


def _run(
    job: AnyJob,
    files: Sequence[bytes],
    cost_model: Optional[PathLike],
    workspace: Workspace,
    host: Optional[str],
    device: Optional[str],
    progress: Callable[[Progress], None],
) -> Tuple[Union[TuneResult, AdaptResult], bytes]:
    if device is not None and host is None:
        raise InputError("--device names one of a host's agents; add --host, or leave it out to use this machine")
    weights = b"" if cost_model is None else read_file(cost_model)
    if cost_model is not None and not weights:
        raise InputError(f"{cost_model} is empty; give a cost model from `tkd train` or `tkd adapt`")
    workspace.resume(job, files)
    with stop_on_signals() as stop, nullcontext(host) if host else _private_host(job, workspace, stop) as address:
        return run_job(
            address,
            less_spent(job, workspace.seconds),
            files,
            agent=device,
            cost_model=weights,
            history=workspace.history,
            report=workspace.add,
            progress=progress,
            stop=stop,
        )
