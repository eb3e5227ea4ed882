"""A tuning job from end to end: import, search, compile, check, and ship the faster library."""

from __future__ import annotations

import math
import time
from concurrent.futures import Future
from pathlib import Path
from typing import Optional, Sequence, Tuple

from tkd_agent.engines.protocol import Extraction
from tkd_agent.frontend.network import Network
from tkd_agent.graph.executable import CUDA
from tkd_agent.jobs.link import Link
from tkd_agent.jobs.preparing import GRAPH_SECONDS, compile_untuned, extract, store_to_tune
from tkd_agent.jobs.profiler import Profiler
from tkd_agent.jobs.shipping import Tell, check, choose_library, compile_tuned, rehearse
from tkd_agent.measure.libraries import native_name
from tkd_agent.measure.pool import WorkerPool, must
from tkd_agent.measure.worker import CallFailed
from tkd_agent.search.tuner import Tuner
from tkd_agent.verify.compare import try_reference
from tkd_agent.verify.isolate import naming_the_operator
from tkd_agent.verify.tensorrt import find_trtexec, time_tensorrt
from tkd_core.errors import InputError, Interrupted, TkdError
from tkd_core.hardware.device import backend_of
from tkd_core.jobs.native import library_file
from tkd_core.jobs.profile import Profile
from tkd_core.jobs.results import LIBRARY, with_library
from tkd_core.jobs.specs import Progress, TuneJob, TuneResult
from tkd_core.records.logs import Record
from tkd_core.system import lock

_REMEASURING_SECONDS = 0.1  # for each task's finalists
_CHECK_SECONDS = 8  # the last round's timing, then checking and timing the libraries
_BYTES_A_BUILD = 1.5e6  # of weights that are packed, linked, loaded and sent in the time that one kernel builds
_LONG_SECONDS, _LONG_TRIALS = 120, 200  # a search that is worth a rehearsal of the check


def tune(
    job: TuneJob, files: Sequence[bytes], history: Sequence[Record], link: Link, folder: Path
) -> Tuple[TuneResult, bytes, Profile]:
    """`files` are the model and its samples. The bytes are the library."""
    start, profiler = time.monotonic(), Profiler()
    end = start + (math.inf if job.seconds is None else job.seconds)
    link.progress(Progress("importing", seconds_left=job.seconds))
    network = store_to_tune(job, files, folder)

    def tell(notice: str) -> None:
        profiler.notices.append(notice)
        link.progress(Progress("", notice=notice))

    workers = WorkerPool(folder, job.target, job.threads, link.stop, profiler)
    with workers, naming_the_operator(workers, network, job.seed, link):
        device = workers.device
        if job.dtype and workers.gpu and not workers.gpu.has_half:
            raise InputError(f"{workers.gpu.name} has no half precision; leave out --dtype")
        link.begin(device)
        with workers.runner() as runner, must(f"run {network.name} in ONNX Runtime"):
            runner.call(try_reference, network, job.seed, timeout=GRAPH_SECONDS)

        def start_untuned() -> Future[Path]:
            return workers.meanwhile(lambda builder: compile_untuned(builder, network, device))

        untuned = start_untuned() if link.leads else None
        extraction = _extract(workers, network, tell)
        search = Tuner(workers, extraction, link, history, job.seed, job.without)
        if untuned and end - start > _LONG_SECONDS and (job.trials is None or job.trials > _LONG_TRIALS):
            rehearse(workers, network, untuned.result(), lambda: search.decide(-math.inf), job.seed)

        def compiling() -> float:
            builds = extraction.kernels / workers.builders + extraction.weight_bytes / _BYTES_A_BUILD
            return builds * search.measurer.mean_build_seconds + _CHECK_SECONDS

        def closing() -> float:
            return compiling() + _REMEASURING_SECONDS * len(extraction.tasks)

        if time.monotonic() + closing() > end and link.leads:
            needed = time.monotonic() - start + closing()
            tell(f"--minutes leaves no time to search: importing and compiling take about {needed:.0f} s")
        converged = search.run(job.trials, end, closing)
        if converged and extraction.tasks:
            tell("every task has converged, or was tuned before on this device, so the search ends early")
        link.progress(Progress("compiling", search.trials, closing(), search.latency_ms, closing=True))
        decision = search.decide(end - compiling())
        profiler.turn_to("compiling")
        untuned = untuned or start_untuned()
        tuned, applied = compile_tuned(workers, network, decision, tell) if extraction.kernels else ([], 0)
        libraries = [untuned.result(), *tuned]
        workers.dismiss_builders()
        link.progress(Progress("checking", search.trials, latency_ms=search.latency_ms, closing=True))
        profiler.turn_to("checking")
        comparison = check(workers, network, libraries, job.seed, tell)
        shipped = choose_library(network, comparison, tell, converged)

    if not native_name(libraries[shipped]):
        tell(
            f"{network.name} has a step that only TVM can run, such as one whose size depends on the data, "
            f"so it gets {LIBRARY} and no {library_file(job.name)}"
        )
    tensorrt_ms = _time_tensorrt(network, link, tell) if backend_of(device.target) == CUDA else None
    algorithms = [
        next(algorithm for algorithm in algorithms if algorithm.name == decision.algorithms[group])
        for group, algorithms in extraction.groups.items()
    ]
    tasks = {
        key
        for algorithm, (plain, *_) in zip(algorithms, extraction.groups.values())
        for key in algorithm.tasks or plain.tasks
    }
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
        engine=workers.engine,
        target=device.target,
        threads=device.cores,
        students=search.students.used,
        inputs=network.inputs,
        dtype=job.dtype,
        tensorrt_ms=tensorrt_ms,
        outputs=comparison.libraries[shipped].outputs,
    )
    profiler.mark(search.trials, search.latency_ms)
    profile = profiler.profile(
        job.names, device, search.earlier_trials, search.parts(decision), workers.peak.operations
    )
    library = libraries[shipped].read_bytes()
    return with_library(result, library), library, profile


def _extract(workers: WorkerPool, network: Network, tell: Tell) -> Extraction:
    try:
        return workers.build(lambda builder: extract(builder, network, workers.device))
    except CallFailed as failure:
        workers.catch_up()  # what TVM cannot compile at all is an error
        tell(f"no task could be extracted ({failure}), so the untuned library is shipped")
        return Extraction([], [], {}, 0, 0)


def _time_tensorrt(network: Network, link: Link, tell: Tell) -> Optional[float]:
    trtexec = find_trtexec()
    if trtexec is None:
        return None
    link.progress(Progress("timing TensorRT", closing=True))
    try:
        with lock.timing(link.stop):
            return time_tensorrt(trtexec, network, {name: network.inputs[name][1] for name in network.sized}, link.stop)
    except Interrupted:
        raise
    except TkdError as error:
        tell(f"there is no comparison with TensorRT: {error}")
        return None
