"""The commands that need an agent, as functions."""

from __future__ import annotations

from contextlib import nullcontext
from pathlib import Path
from typing import Callable, Optional, Sequence, Tuple, Union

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
from tkd_core.workspace import Workspace
from tkd_host.local import local_host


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
    progress: Callable[[Progress], None] = lambda _: None,
) -> TuneResult:
    """Tune an ONNX model, and write model.so, records.json and result.json in the folder `out`."""
    job = tuning_job(network, minutes=minutes, trials=trials, shapes=shapes, target=target, threads=threads, seed=seed)
    with Workspace.for_tuning(Path(out)) as workspace:
        result, library = _run(job, [network], model, workspace, host, device, progress)
        assert isinstance(result, TuneResult)
        return workspace.ship(result, library)


def adapt(
    networks: Paths,
    out: PathLike,
    *,
    teacher: Optional[PathLike] = None,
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
    """Write a student for the agent's device, from the tasks of `networks`, or else of a built-in spread."""
    networks = path_list(networks)
    job = make_job(
        AdaptJob,
        names=tuple(map(model_name, networks)),
        shapes=shapes or {},
        target=target,
        threads=threads,
        seconds=budget_seconds(minutes),
        seed=seed,
        ratio=ratio,
        sampler=sampler,
        transfer=transfer,
    )
    refuse_overwriting(out, [*networks, teacher])
    with Workspace.for_adapting(Path(out)) as workspace:
        result, bundle = _run(job, networks, teacher, workspace, host, device, progress)
        assert isinstance(result, AdaptResult)
        write_file(Path(out), bundle)
    return result


def _run(
    job: AnyJob,
    networks: Sequence[PathLike],
    cost_model: Optional[PathLike],
    workspace: Workspace,
    host: Optional[str],
    device: Optional[str],
    progress: Callable[[Progress], None],
) -> Tuple[Union[TuneResult, AdaptResult], bytes]:
    if device is not None and host is None:
        raise InputError("--device names one of a host's agents; add --host, or leave it out to use this machine")
    models = [read_file(network) for network in networks]
    weights = b"" if cost_model is None else read_file(cost_model)
    if cost_model is not None and not weights:
        raise InputError(f"{cost_model} is empty; give a cost model from `tkd train` or `tkd adapt`")
    workspace.resume(job, models)
    with stop_on_signals() as stop, nullcontext(host) if host else local_host(workspace.state, stop) as address:
        return run_job(
            address,
            less_spent(job, workspace.seconds),
            models,
            agent=device,
            cost_model=weights,
            history=workspace.history,
            report=workspace.add,
            progress=progress,
            stop=stop,
        )
