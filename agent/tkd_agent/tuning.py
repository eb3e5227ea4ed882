"""A tuning job from end to end: import, search, compile, check, and ship the faster library."""

from __future__ import annotations

import math
import time
from pathlib import Path
from typing import List, Optional, Sequence, Tuple

from tkd_agent.comparison import compare, try_reference
from tkd_agent.engines import Engine
from tkd_agent.link import Link
from tkd_agent.network import Network
from tkd_agent.preparing import GRAPH_SECONDS, kept_path, prepare_for_tuning, store_networks
from tkd_agent.search import Search
from tkd_agent.workers.worker import CallFailed
from tkd_agent.workers.workshop import Workshop, must
from tkd_core.errors import TkdError
from tkd_core.jobs import Progress, TuneJob, TuneResult
from tkd_core.records import Record
from tkd_core.runtime import PROVIDER

_CHECK_SECONDS = 16  # the last round's timing, then loading, checking and timing the libraries


def tune(job: TuneJob, model: bytes, history: Sequence[Record], link: Link, folder: Path) -> Tuple[TuneResult, bytes]:
    """Returns the library too."""
    start = time.monotonic()
    end = start + (math.inf if job.seconds is None else job.seconds)
    link.progress(Progress("importing", seconds_left=job.seconds))
    (network,) = store_networks(job.names, [model], job.shapes, folder)

    with Workshop(folder, job.target, job.threads, link.stop) as workshop:
        device = workshop.device
        link.begin(device)
        with workshop.runner() as runner, must(f"run {network.name} in ONNX Runtime"):
            runner.call(try_reference, network, job.seed, timeout=GRAPH_SECONDS)
        extraction, untuned = prepare_for_tuning(workshop, network)
        search = Search(workshop, extraction.tasks, link, history, job.seed)

        def closing_seconds() -> float:
            """The final compile repeats the extraction's passes, and builds a kernel for each task."""
            return extraction.seconds + len(extraction.tasks) * search.measurer.mean_build_seconds + _CHECK_SECONDS

        def tell(phase: str, notice: Optional[str] = None) -> None:
            link.progress(Progress(phase, search.trials, closing_seconds(), search.latency_ms, notice))

        if time.monotonic() + closing_seconds() > end:
            needed = time.monotonic() - start + closing_seconds()
            tell("compiling", f"--minutes leaves no time to search: importing and compiling take about {needed:.0f} s")
        search.run(job.trials, end, closing_seconds)

        tell("compiling")
        workshop.dismiss_builders(keep=1)
        libraries, applied = [untuned], 0
        if search.winners:
            try:
                tuned, applied = _compile_tuned(workshop, network, search.winners)
                libraries.append(tuned)
            except CallFailed as failure:
                tell("compiling", f"the tuned network did not compile ({failure}), so the untuned one is shipped")
        workshop.dismiss_builders()
        link.progress(Progress("checking", search.trials, latency_ms=search.latency_ms))
        with workshop.runner() as runner, must("run the compiled network"):
            paths = list(map(str, libraries))
            comparison = runner.call(compare, network, paths, device.cores, job.seed, timeout=GRAPH_SECONDS)

    verdicts = comparison.libraries
    correct = [(verdict, path) for verdict, path in zip(verdicts, libraries) if verdict.correct]
    if not correct:
        error = verdicts[-1].max_abs_error
        how = "in its shapes or NaNs" if error is None else f"by {error:.3g}"
        raise TkdError(
            f"TVM's build of {network.name} differs from ONNX Runtime {how}, even untuned; nothing is shipped"
        )
    shipped, library = min(correct, key=lambda pair: pair[0].ms)
    if library != libraries[-1]:
        why = "is slower; give it more --minutes" if verdicts[-1].correct else "differs from ONNX Runtime"
        tell("checking", f"the untuned library is shipped, because the tuned one {why}")
    result = TuneResult(
        latency_ms=shipped.ms,
        untuned_ms=verdicts[0].ms,
        onnxruntime_ms=comparison.onnxruntime_ms,
        onnxruntime_provider=PROVIDER,
        max_abs_error=shipped.max_abs_error or 0.0,
        trials=search.trials,
        seconds=time.monotonic() - start,
        tasks=len(extraction.tasks),
        tasks_tuned=0 if library == untuned else applied,
        engine=workshop.engine,
        target=device.target,
        threads=device.cores,
        students=search.students.used,
        inputs=network.inputs,
    )
    return result, library.read_bytes()


def _compile_tuned(workshop: Workshop, network: Network, winners: List[Record]) -> Tuple[Path, int]:
    device, programs = workshop.device, [winner.program for winner in winners]
    tuned = kept_path(network, device, "tuned.so")
    (applied,) = workshop.share_out(
        lambda builder, path: builder.call(Engine.compile, network, device, programs, path, timeout=GRAPH_SECONDS),
        [str(tuned)],
    )
    return tuned, applied
