"""A tuning job from end to end: import, search, compile, check, and ship the faster library."""

from __future__ import annotations

import math
import time
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Callable, List, Optional, Sequence, Tuple

from msgspec.structs import replace

from tkd_agent.comparison import Comparison, Verdict, compare, try_reference
from tkd_agent.engines import Decision, Engine, Extraction
from tkd_agent.link import Link
from tkd_agent.network import Network
from tkd_agent.preparing import GRAPH_SECONDS, compile_untuned, extract, store_networks
from tkd_agent.search import Search
from tkd_agent.tensorrt import find_trtexec, time_tensorrt
from tkd_agent.workers.worker import CallFailed, Worker
from tkd_agent.workers.workshop import Workshop, must
from tkd_core import lock
from tkd_core.errors import Interrupted, TkdError
from tkd_core.jobs import Progress, TuneJob, TuneResult
from tkd_core.records import Record

Tell = Callable[[str], None]

_FINAL_SECONDS = 0.1  # for each task's finalists
_CHECK_SECONDS = 8  # the last round's timing, then checking and timing the libraries
_BYTES_A_BUILD = 1.5e6  # of weights that are packed, linked, loaded and sent in the time that one kernel builds


def tune(job: TuneJob, model: bytes, history: Sequence[Record], link: Link, folder: Path) -> Tuple[TuneResult, bytes]:
    """Returns the library too."""
    start = time.monotonic()
    end = start + (math.inf if job.seconds is None else job.seconds)
    link.progress(Progress("importing", seconds_left=job.seconds))
    network = replace(store_networks(job.names, [model], job.shapes, folder)[0], dtype=job.dtype)

    def tell(notice: str) -> None:
        link.progress(Progress("", notice=notice))

    with Workshop(folder, job.target, job.threads, link.stop) as workshop:
        device = workshop.device
        link.begin(device)
        with workshop.runner() as runner, must(f"run {network.name} in ONNX Runtime"):
            runner.call(try_reference, network, job.seed, timeout=GRAPH_SECONDS)

        def start_untuned() -> Future[Path]:
            return workshop.meanwhile(lambda builder: compile_untuned(builder, network, device))

        untuned = start_untuned() if link.leads else None
        extraction = _extract(workshop, network, tell)
        search = Search(workshop, extraction, link, history, job.seed, job.without)

        def compiling() -> float:
            builds = 0.7 * extraction.kernels + extraction.weight_bytes / _BYTES_A_BUILD
            return builds * search.measurer.mean_build_seconds + _CHECK_SECONDS

        def closing() -> float:
            return compiling() + _FINAL_SECONDS * len(extraction.tasks)

        if time.monotonic() + closing() > end and link.leads:
            needed = time.monotonic() - start + closing()
            tell(f"--minutes leaves no time to search: importing and compiling take about {needed:.0f} s")
        if search.run(job.trials, end, closing) and extraction.tasks:
            tell("every task has converged, or was tuned before on this device, so the search ends early")
        link.progress(Progress("compiling", search.trials, closing(), search.latency_ms))
        decision = search.decide(end - compiling())
        untuned = untuned or start_untuned()
        tuned, applied = _compile(workshop, network, decision, tell) if extraction.kernels else ([], 0)
        libraries = [untuned.result(), *tuned]
        workshop.dismiss_builders()
        link.progress(Progress("checking", search.trials, latency_ms=search.latency_ms))
        comparison = _check(workshop, network, libraries, job.seed, tell)

    shipped = _choose_library(network, comparison, tell)
    tensorrt_ms = _time_tensorrt(network, job, link, tell) if device.kind == "gpu" else None
    ways = [
        next(way for way in ways if way.name == decision.ways[choice]) for choice, ways in extraction.choices.items()
    ]
    tasks = {key for way, (plain, *_) in zip(ways, extraction.choices.values()) for key in way.tasks or plain.tasks}
    result = TuneResult(
        latency_ms=comparison.libraries[shipped].ms,
        untuned_ms=comparison.libraries[0].ms,
        onnxruntime_ms=comparison.onnxruntime_ms,
        onnxruntime_provider=comparison.onnxruntime_provider,
        max_abs_error=comparison.libraries[shipped].max_abs_error or 0.0,
        trials=search.trials,
        seconds=time.monotonic() - start,
        tasks=len(tasks),
        tasks_tuned=applied if shipped else 0,
        engine=workshop.engine,
        target=device.target,
        threads=device.cores,
        students=search.students.used,
        inputs=network.inputs,
        dtype=job.dtype,
        tensorrt_ms=tensorrt_ms,
    )
    return result, libraries[shipped].read_bytes()


def _extract(workshop: Workshop, network: Network, tell: Tell) -> Extraction:
    try:
        return workshop.share_out(lambda builder, _: extract(builder, network, workshop.device), [None])[0]
    except CallFailed as failure:
        workshop.catch_up()  # what TVM cannot compile at all is an error
        tell(f"no task could be extracted ({failure}), so the untuned library is shipped")
        return Extraction([], [], {}, 0, 0)


def _compile(workshop: Workshop, network: Network, decision: Decision, tell: Tell) -> Tuple[List[Path], int]:
    """The library, unless it fails, and how many tasks have their program in it."""

    def compile_to(builder: Worker, path: Path) -> int:
        return builder.call(Engine.compile, network, workshop.device, decision, str(path), timeout=GRAPH_SECONDS)

    tuned = network.kept(workshop.device, "tuned.so")
    try:
        return [tuned], workshop.share_out(compile_to, [tuned])[0]
    except CallFailed as failure:
        tell(f"the tuned network did not compile ({failure}), so the untuned one is shipped")
        return [], 0


def _check(workshop: Workshop, network: Network, libraries: Sequence[Path], seed: int, tell: Tell) -> Comparison:
    """A kernel that was never tried may fail to launch. Its library then counts as wrong, with a latency of 0."""

    def run(some: Sequence[Path]) -> Comparison:
        facts = workshop.device.cores, seed, workshop.device.kind == "gpu"
        return runner.call(compare, network, list(map(str, some)), *facts, timeout=GRAPH_SECONDS)

    with workshop.runner() as runner, must("run the compiled network"):
        try:
            return run(libraries)
        except CallFailed as failure:
            for sound, broken in ((1, "untuned"), (0, "tuned")) if len(libraries) > 1 else ():
                with suppress(CallFailed):
                    alone, verdicts = run([libraries[sound]]), [Verdict(0, None, False)] * 2
                    verdicts[sound] = alone.libraries[0]
                    tell(f"the {broken} library does not run ({failure})")
                    return replace(alone, libraries=verdicts)
            raise


def _time_tensorrt(network: Network, job: TuneJob, link: Link, tell: Tell) -> Optional[float]:
    trtexec = find_trtexec()
    if trtexec is None:
        return None
    link.progress(Progress("timing TensorRT"))
    try:
        with lock.timing(link.stop):
            return time_tensorrt(trtexec, network, job.shapes, link.stop)
    except Interrupted:
        raise
    except TkdError as error:
        tell(f"there is no comparison with TensorRT: {error}")
        return None


def _choose_library(network: Network, comparison: Comparison, tell: Tell) -> int:
    """The faster of those that are correct. The first is the untuned one."""
    verdicts = comparison.libraries
    correct = [number for number, verdict in enumerate(verdicts) if verdict.correct]
    if not correct:
        error = verdicts[-1].max_abs_error
        how = "in its shapes or NaNs" if error is None else f"by {error:.3g}"
        raise TkdError(
            f"TVM's build of {network.name} differs from ONNX Runtime {how}, even untuned; nothing is shipped"
            + "; leave out --dtype" * bool(network.dtype)
        )
    shipped = min(correct, key=lambda number: verdicts[number].ms)
    if shipped != len(verdicts) - 1 and verdicts[-1].ms:
        why = "is slower; give it more --minutes" if verdicts[-1].correct else "differs from ONNX Runtime"
        tell(f"the untuned library is shipped, because the tuned one {why}")
    return shipped
