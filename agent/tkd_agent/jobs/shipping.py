"""Which library the user gets: the faster of those that compile, run, and agree with ONNX Runtime."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path
from typing import List, Sequence, Tuple

from msgspec.structs import replace

from tkd_agent.frontend.inputs import load_arrays, sample_inputs, save_arrays
from tkd_agent.frontend.network import Network
from tkd_agent.graph.executable import CUDA
from tkd_agent.jobs.compiling import Compiled, Tell
from tkd_agent.jobs.preparing import GRAPH_SECONDS
from tkd_agent.measure.in_network import described_kernels, profile_libraries
from tkd_agent.measure.pool import WorkerPool, must
from tkd_agent.measure.worker import CallFailed
from tkd_agent.verify.compare import Comparison, Verdict, compare, is_correct
from tkd_agent.verify.isolate import Broken, Misread
from tkd_core.errors import TkdError
from tkd_core.hardware.device import backend_of
from tkd_core.jobs.profile import NetworkProfile

_CONTEST_SECONDS, _REPORT_SECONDS = 1.0, 0.5  # for which each library is profiled


def rehearse(workers: WorkerPool, network: Network, untuned: Path, tuned: Sequence[Path], seed: int) -> None:
    """Raises now what the check would after the search: a model that TVM misreads is wrong in every library."""
    with workers.runner() as runner:
        for library in (*tuned, untuned):
            with suppress(CallFailed):
                if runner.call(is_correct, network, str(library), seed, timeout=GRAPH_SECONDS):
                    return
    choose_library(network, check(workers, network, [untuned, *tuned], seed, lambda _: None), lambda _: None)


def profile(
    workers: WorkerPool, network: Network, libraries: Sequence[Path], seed: int, seconds: float = _REPORT_SECONDS
) -> List[NetworkProfile]:
    """Times each kernel of some libraries in place. If one of them cannot be profiled, none is."""
    if any(described_kernels(library) is None for library in libraries):
        return []
    arrays, given = workers.folder / "profiled.npz", load_arrays(network.samples) if network.samples else {}
    save_arrays(arrays, {**sample_inputs(network.inputs, seed), **given})
    with workers.runner() as runner, suppress(CallFailed):
        return runner.call(profile_libraries, list(map(str, libraries)), str(arrays), seconds, timeout=GRAPH_SECONDS)
    return []


def profile_in_turn(
    workers: WorkerPool, network: Network, entrants: Sequence[Compiled], seed: int
) -> List[Tuple[Compiled, NetworkProfile]]:
    """Profiles some tuned libraries in turn, and returns each with its profile."""
    return list(zip(entrants, profile(workers, network, [each.path for each in entrants], seed, _CONTEST_SECONDS)))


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


def choose_library(network: Network, comparison: Comparison, tell: Tell, converged: bool = False) -> int:
    """Returns the number of the faster of those that are correct. The first is the untuned one."""
    verdicts = comparison.libraries
    correct = [number for number, verdict in enumerate(verdicts) if verdict.correct]
    if not correct:
        remedy = "leave out --dtype" if network.dtype else "if that is close enough, give --tolerance"
        fault = f"TVM's build of {network.name} differs from ONNX Runtime, even untuned ({verdicts[0].fault})"
        if network.tolerance is not None:  # with a strict one, any operator would seem to be at fault
            raise TkdError(f"{fault}; nothing is shipped; give a larger --tolerance, or leave it out")
        raise Misread(f"{fault}; nothing is shipped; {remedy}")
    shipped, tuned = min(correct, key=lambda number: verdicts[number].ms), verdicts[-1]
    if shipped != len(verdicts) - 1 and tuned.ms:
        slower = "is slower" if converged else "is slower; give it more --minutes or --trials"
        why = slower if tuned.correct else f"differs from ONNX Runtime ({tuned.fault})"
        tell(f"the untuned library is shipped, because the tuned one {why}")
    return shipped
