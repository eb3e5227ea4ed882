"""Which library the user gets: the faster of those that compile, run, and agree with ONNX Runtime."""

from __future__ import annotations

import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Callable, List, Sequence, Tuple

from msgspec.structs import replace

from tkd_agent.engines.protocol import Decision
from tkd_agent.frontend.inputs import load_arrays, sample_inputs, save_arrays
from tkd_agent.frontend.network import Network
from tkd_agent.graph.artifacts import Artifacts
from tkd_agent.graph.assembly import Built, Order, build_order, link_tuned, list_orders
from tkd_agent.graph.executable import CUDA
from tkd_agent.jobs.preparing import GRAPH_SECONDS
from tkd_agent.measure.in_network import profile_library
from tkd_agent.measure.pool import WorkerPool, must
from tkd_agent.measure.stopwatch import try_kernel
from tkd_agent.measure.worker import CallFailed, Worker
from tkd_agent.verify.compare import Comparison, Verdict, compare, is_correct
from tkd_agent.verify.isolate import Broken, Misread
from tkd_core.hardware.device import backend_of
from tkd_core.jobs.profile import KernelProfile

Tell = Callable[[str], None]

_PROFILE_SECONDS = 0.5
_PATIENCE = 4  # times a trial's limit, for a chosen program


def rehearse(
    workers: WorkerPool,
    network: Network,
    artifacts: Artifacts,
    untuned: Path,
    decide: Callable[[], Decision],
    seed: int,
) -> None:
    """Raises now what the check would after the search: a model that TVM misreads is wrong in every library."""
    with workers.runner() as runner, suppress(CallFailed):
        if runner.call(is_correct, network, str(untuned), seed, timeout=GRAPH_SECONDS):
            return
    tuned, _ = compile_tuned(workers, network, artifacts, decide(), lambda _: None)
    choose_library(network, check(workers, network, [untuned, *tuned], seed, lambda _: None), lambda _: None)


def compile_tuned(
    workers: WorkerPool, network: Network, artifacts: Artifacts, decision: Decision, tell: Tell
) -> Tuple[List[Path], int]:
    """Returns the library, unless it fails, and how many tasks have their program in it."""
    tuned = artifacts.path("tuned.so")
    try:
        with tempfile.TemporaryDirectory(dir=workers.folder) as folder:
            orders = workers.build(lambda one: one.call(list_orders, artifacts, decision, timeout=GRAPH_SECONDS))
            kernels = _build_kernels(workers, artifacts, orders, folder, tell)
            facts = network, artifacts, workers.device, decision, kernels, str(tuned)
            workers.build(lambda builder: builder.call(link_tuned, *facts, timeout=GRAPH_SECONDS))
    except CallFailed as failure:
        workers.catch_up()  # the untuned one may fail too
        tell(f"the tuned network did not compile ({failure}), so the untuned one is shipped")
        return [], 0
    unapplied = {each.order.task for each in kernels if not each.order.program}
    return [tuned], len({each.order.task for each in kernels} - unapplied)


def _build_kernels(
    workers: WorkerPool, artifacts: Artifacts, orders: List[Order], folder: str, tell: Tell
) -> List[Built]:
    """A program may never have been tried. If it fails to build, or to launch, its task alone gets TVM's schedule."""
    causes: List[str] = []

    def build(builder: Worker, order: Order) -> Built:
        limit = _PATIENCE * workers.build_limit if order.program else GRAPH_SECONDS
        try:
            return builder.call(build_order, artifacts, workers.device, order, folder, timeout=limit)
        except CallFailed as failure:
            if not order.program:
                raise
            causes.append(str(failure))
            return build(builder, replace(order, program=None))

    kernels = workers.share_out(build, orders)
    for number, kernel in enumerate(kernels):
        try:
            if kernel.alone:
                with workers.runner() as runner:
                    runner.call(try_kernel, kernel.alone, timeout=_PATIENCE * workers.build_limit)
        except CallFailed as failure:
            causes.append(str(failure))
            (kernels[number],) = workers.share_out(build, [replace(kernel.order, program=None)])
    if causes:
        tell(f"{len(causes)} of the chosen programs failed ({causes[0]}), so their tasks have TVM's own schedules")
    return kernels


def check(workers: WorkerPool, network: Network, libraries: Sequence[Path], seed: int, tell: Tell) -> Comparison:
    """A kernel that was never tried may fail to launch. Its library then counts as wrong, with a latency of 0."""

    def run(some: Sequence[Path]) -> Comparison:
        facts = workers.device.cores, seed, backend_of(workers.device.target) == CUDA
        return runner.call(compare, network, list(map(str, some)), *facts, timeout=GRAPH_SECONDS)

    with workers.runner() as runner, must("run the compiled network", Broken):
        try:
            return run(libraries)
        except CallFailed as failure:
            for sound, broken in ((1, "untuned"), (0, "tuned")) if len(libraries) > 1 else ():
                with suppress(CallFailed):
                    alone, verdicts = run([libraries[sound]]), [Verdict(0, None, "it does not run")] * 2
                    verdicts[sound] = alone.libraries[0]
                    tell(f"the {broken} library does not run ({failure})")
                    return replace(alone, libraries=verdicts)
            raise


def time_in_network(workers: WorkerPool, network: Network, library: Path, seed: int) -> List[KernelProfile]:
    """Times each of the library's kernels in place, for the report. One that cannot be profiled gives none."""
    arrays, given = workers.folder / "profiled.npz", load_arrays(network.samples) if network.samples else {}
    save_arrays(arrays, {**sample_inputs(network.inputs, seed), **given})
    with workers.runner() as runner, suppress(CallFailed):
        if profile := runner.call(profile_library, str(library), str(arrays), _PROFILE_SECONDS, timeout=GRAPH_SECONDS):
            return profile.kernels
    return []


def choose_library(network: Network, comparison: Comparison, tell: Tell, converged: bool = False) -> int:
    """Returns the number of the faster of those that are correct. The first is the untuned one."""
    verdicts = comparison.libraries
    correct = [number for number, verdict in enumerate(verdicts) if verdict.correct]
    if not correct:
        remedy = "leave out --dtype" if network.dtype else "if that is close enough, give --tolerance"
        raise Misread(
            f"TVM's build of {network.name} differs from ONNX Runtime, even untuned ({verdicts[0].fault}); "
            f"nothing is shipped; {remedy}"
        )
    shipped, tuned = min(correct, key=lambda number: verdicts[number].ms), verdicts[-1]
    if shipped != len(verdicts) - 1 and tuned.ms:
        slower = "is slower" if converged else "is slower; give it more --minutes"
        why = slower if tuned.correct else f"differs from ONNX Runtime ({tuned.fault})"
        tell(f"the untuned library is shipped, because the tuned one {why}")
    return shipped
