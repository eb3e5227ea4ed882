"""A tuning job from end to end: import, search, compile, check, and ship the faster library."""

from __future__ import annotations

import math
import time
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import List, Optional, Sequence, Tuple

from msgspec.structs import replace

from tkd_agent.engines.protocol import Decision, Extraction
from tkd_agent.frontend.network import Network
from tkd_agent.graph.artifacts import Artifacts
from tkd_agent.graph.executable import CUDA
from tkd_agent.hardware.memory import release_memory
from tkd_agent.jobs.compiling import Compiled, NetworkCompiler, Tell
from tkd_agent.jobs.link import Link
from tkd_agent.jobs.preparing import (
    GRAPH_SECONDS,
    compile_untuned,
    emulates_half,
    extract,
    require_precision,
    store_to_tune,
)
from tkd_agent.jobs.profiler import Profiler
from tkd_agent.jobs.shipping import check, choose_library, profile, profile_in_turn, rehearse
from tkd_agent.measure.libraries import native_name
from tkd_agent.measure.pool import WorkerPool, must
from tkd_agent.measure.worker import CallFailed
from tkd_agent.remote.pool import worker_pool
from tkd_agent.search.in_network import best_of
from tkd_agent.search.tuner import Tuner
from tkd_agent.verify.compare import Comparison, try_reference, weak_check
from tkd_agent.verify.isolate import naming_the_operator
from tkd_agent.verify.tensorrt import find_trtexec, time_tensorrt
from tkd_core.errors import Interrupted, TkdError
from tkd_core.hardware.device import Device, backend_of
from tkd_core.jobs.native import library_file
from tkd_core.jobs.profile import KernelProfile, Profile
from tkd_core.jobs.results import LIBRARY, with_library
from tkd_core.jobs.specs import Progress, TuneJob, TuneResult
from tkd_core.records.logs import Record
from tkd_core.system import lock

_IMPORT_STEPS = 4
_TOO_LARGE_FOR_TWO = 128 << 20  # bytes of weights, which two builders should not import at the same time
_REMEASURING_SECONDS = 0.1  # for each task's finalists
_CHECK_SECONDS = 8  # the last round's timing, then checking and timing the libraries
_RIVAL_SECONDS = 3  # of profiling, for each further library
_BYTES_A_BUILD = 1.5e6  # of weights that are packed, linked, loaded and sent in the time that one kernel builds
_LONG_SECONDS, _LONG_TRIALS = 120, 200  # a search that is worth a rehearsal of the check


def tune(
    job: TuneJob, files: Sequence[Path], history: Sequence[Record], link: Link, folder: Path
) -> Tuple[TuneResult, bytes, Profile]:
    """Runs a tuning job in `folder`, and returns its result, its library and its profile.

    `files` are the model and its samples, and `history` holds the records of the job's earlier runs.
    """
    session = link.builders()
    run = _Tuning(job, link)
    run.importing(1, "checking the model")
    network = store_to_tune(job, files, folder)
    release_memory()
    run.importing(2, "starting TVM")
    workers = worker_pool(session, folder, job.target, job.threads, link.stop, run.profiler, network.weight_bytes)
    with workers, naming_the_operator(workers, network, job.seed, link):
        run.prepare(workers, network, history)
        run.search()
        run.compile()
        run.check()
    return run.result()


class _Tuning:
    """The stages of one run. Each leaves what the later ones need in the attributes."""

    _workers: WorkerPool
    _network: Network
    _artifacts: Artifacts
    _extraction: Extraction
    _weak_outputs: List[str]
    _tuner: Tuner
    _ended_early: bool  # so that more minutes would not help
    _compiler: NetworkCompiler
    _decision: Decision
    _libraries: List[Path]  # the untuned one, and then the tuned one if it compiled
    _comparison: Comparison
    _shipped: int
    _kernels: List[KernelProfile]  # of the shipped one

    def __init__(self, job: TuneJob, link: Link) -> None:
        self._job, self._link, self.profiler = job, link, Profiler()
        self._start = time.monotonic()
        self._end = self._start + (math.inf if job.seconds is None else job.seconds)
        self._untuned: Optional[Future[Path]] = None
        self._untuned_step = "starting"
        self._is_long = self._end - self._start > _LONG_SECONDS and (job.trials is None or job.trials > _LONG_TRIALS)
        self._first_picks: Optional[Decision] = None  # what this run would have shipped with no search
        self._first_library: Optional[Compiled] = None
        self._latency_ms: Optional[float] = None  # of the tuned library, once that has been profiled

    def tell(self, notice: str) -> None:
        self.profiler.notices.append(notice)
        self._link.progress(Progress("", notice=notice))

    def importing(self, number: int, step: str) -> None:
        left = None if self._job.seconds is None else self._end - time.monotonic()
        self._link.progress(Progress(f"importing, step {number} of {_IMPORT_STEPS}: {step}", seconds_left=left))

    def prepare(self, workers: WorkerPool, network: Network, history: Sequence[Record]) -> None:
        """Refuses what cannot be done, and then plans the network while another builder compiles it untuned."""
        job, link = self._job, self._link
        self._workers, self._network, self._artifacts = workers, network, Artifacts.beside(network, workers.device)
        require_precision(workers, network, self.tell)
        if notice := other_devices(history, workers.device):
            self.tell(notice)
        link.begin(workers.device)
        self.importing(3, "running the model in ONNX Runtime")
        with workers.runner() as runner, must(f"run {network.name} in ONNX Runtime"):
            self._weak_outputs = runner.call(try_reference, network, job.seed, timeout=GRAPH_SECONDS)
        if self._weak_outputs:
            self.tell(weak_check(self._weak_outputs, network.samples is not None))
        if link.is_leader:
            self._start_untuned()
            if network.weight_bytes > _TOO_LARGE_FOR_TWO:
                self._wait_for_untuned()
        self._extraction = self._extract()
        self._tuner = Tuner(workers, self._extraction, link, history, job.seed, job.techniques)
        self._compiler = NetworkCompiler(workers, network, self._artifacts, self.tell)

    def search(self) -> None:
        """Searches until the trials are spent, or until only the time to finish is left."""
        job, tuner = self._job, self._tuner
        if self._untuned and job.trials != 0 and self._extraction.tasks:
            self._first_picks = tuner.decide(-math.inf)
        if self._untuned and self._is_long:
            self._rehearse(self._untuned)
        if time.monotonic() + self._closing_seconds() > self._end and self._link.is_leader:
            needed = time.monotonic() - self._start + self._closing_seconds()
            self.tell(f"--minutes leaves no time to search: importing and compiling take about {needed:.0f} s")
        self._ended_early = tuner.run(job.trials, self._end, self._closing_seconds)
        if self._ended_early and self._extraction.tasks:
            self.tell(early_end(tuner.failures, len(tuner.states)))

    def _rehearse(self, untuned: Future[Path]) -> None:
        """Compiles the first picks before a long search, to check them early and to time what the search cannot see."""
        if self._first_picks:
            self.importing(4, "compiling the first picks")
            with suppress(CallFailed):
                self._first_library = self._compiler.compile(self._first_picks)
        self._wait_for_untuned()
        tuned = [self._first_library.path] if self._first_library else []
        rehearse(self._workers, self._network, untuned.result(), tuned, self._job.seed)
        for first in profile(self._workers, self._network, tuned, self._job.seed) if tuned else ():
            self._tuner.untuned_seconds = sum(each.ms or 0 for each in first.kernels if not each.algorithm) / 1e3

    def compile(self) -> None:
        """Compiles the search's choice, and keeps of it what is also the fastest inside the network."""
        tuner = self._tuner
        self._link.progress(
            Progress("compiling", tuner.trials, self._closing_seconds(), tuner.latency_ms, closing=True)
        )
        self._decision = tuner.decide(self._end - self._compiling_seconds())
        self.profiler.turn_to("compiling")
        untuned, tuned = self._untuned or self._start_untuned(), []
        try:
            if self._extraction.kernels:
                searched = self._compiler.compile(self._decision)
                fastest = self._fastest_in_network(searched)
                self._compiler.attach(fastest, searched.decision)
                tuned, self._decision = [fastest.path], fastest.decision
        except CallFailed as failure:
            self._workers.catch_up()  # the untuned one may fail too
            self.tell(f"the tuned network did not compile ({failure}), so the untuned one is shipped")
        self._libraries = [untuned.result(), *tuned]
        self._workers.dismiss_builders()

    def _fastest_in_network(self, searched: Compiled) -> Compiled:
        """The search's library must beat the first picks'. A long job also mixes them, and the runners-up, by layer."""
        if not self._first_picks or self._tuner.trials == self._tuner.earlier_trials:
            return searched
        in_turn = partial(profile_in_turn, self._workers, self._network, seed=self._job.seed)
        with suppress(CallFailed):  # a rival that fails is no rival
            first, rivals = self._first_library or self._compiler.compile(self._first_picks), [searched]
            if self._is_long:
                runners_up = self._compiler.compile(self._tuner.runners_up(searched.decision))
                if profiled := in_turn([searched, first, runners_up]):
                    entrants = [(library.decision, its_profile) for library, its_profile in profiled]
                    mix = best_of(self._artifacts.read_plan(), entrants)
                    rivals += [self._compiler.compile(replace(mix, chains=chains)) for chains in self._chainings()]
            if profiled := in_turn([*rivals, first]):
                best, its_profile = min(profiled, key=lambda each: each[1].latency_ms)
                self._latency_ms = its_profile.latency_ms
                return best
        return searched

    def _chainings(self) -> Tuple[bool, ...]:
        """Chains are chosen by an estimate, which a device may prove wrong."""
        return (True, False) if self._workers.device.kind == "cpu" else (True,)

    def check(self) -> None:
        estimate = self._latency_ms or self._tuner.latency_ms
        self._link.progress(Progress("checking", self._tuner.trials, latency_ms=estimate, closing=True))
        self.profiler.turn_to("checking")
        self._comparison = check(self._workers, self._network, self._libraries, self._job.seed, self.tell)
        is_final = self._ended_early or emulates_half(self._job.dtype, self._workers.device)
        self._shipped = choose_library(self._network, self._comparison, self.tell, is_final)
        profiles = profile(self._workers, self._network, [self._libraries[self._shipped]], self._job.seed)
        self._kernels = profiles[0].kernels if profiles else []

    def result(self) -> Tuple[TuneResult, bytes, Profile]:
        """TensorRT is timed only now, when the workers have given their memory back."""
        job, network, device, tuner = self._job, self._network, self._workers.device, self._tuner
        path, verdict = self._libraries[self._shipped], self._comparison.libraries[self._shipped]
        if not native_name(path):
            self.tell(
                f"{network.name} has a step that only TVM can run, such as one whose size depends on the data, "
                f"so it gets {LIBRARY} and no {library_file(job.name)}"
            )
        tensorrt_ms = _time_tensorrt(network, self._link, self.tell) if backend_of(device.target) == CUDA else None
        result = TuneResult(
            latency_ms=verdict.ms,
            untuned_ms=self._comparison.libraries[0].ms,
            onnxruntime_ms=self._comparison.onnxruntime_ms,
            onnxruntime_provider=self._comparison.onnxruntime_provider,
            max_abs_error=verdict.max_abs_error or 0.0,
            trials=tuner.trials,
            seconds=time.monotonic() - self._start,
            tasks=self._extraction.count_tasks(self._decision),
            tasks_tuned=len(self._decision.programs) if self._shipped else 0,
            engine=self._workers.engine,
            target=device.target,
            threads=device.cores,
            students=tuner.students.used,
            inputs=network.inputs,
            dtype=job.dtype,
            tensorrt_ms=tensorrt_ms,
            outputs=verdict.outputs,
            weakly_checked=tuple(self._weak_outputs),
        )
        self.profiler.mark(tuner.trials, self._latency_ms or tuner.latency_ms)
        parts, peak = tuner.parts(self._decision), self._workers.peak.operations
        library = path.read_bytes()
        noted = self.profiler.profile(job.names, device, tuner.earlier_trials, parts, peak, self._kernels)
        return with_library(result, library), library, noted

    def _start_untuned(self) -> Future[Path]:
        def note(step: str) -> None:
            self._untuned_step = step

        facts = self._network, self._workers.device, self._artifacts
        self._untuned = self._workers.meanwhile(lambda builder: compile_untuned(builder, *facts, note))
        return self._untuned

    def _wait_for_untuned(self) -> None:
        while self._untuned and wait([self._untuned], timeout=1).not_done:
            self.importing(4, f"the untuned library, {self._untuned_step}")

    def _extract(self) -> Extraction:
        facts = self._network, self._workers.device, self._artifacts
        try:
            return self._workers.build(lambda builder: extract(builder, *facts, partial(self.importing, 4)))
        except CallFailed as failure:
            self._workers.catch_up()  # what TVM cannot compile at all is an error
            self.tell(f"no task could be extracted ({failure}), so the untuned library is shipped")
            return Extraction([], [], {}, 0, 0)

    def _compiling_seconds(self) -> float:
        """The search's library is followed by the first picks', or in a long job by the runners-up' and the mix."""
        extraction, builders = self._extraction, self._workers.builders
        linking = extraction.weight_bytes / _BYTES_A_BUILD
        rivals = 0 if not self._first_picks else 3 if self._is_long else 1
        builds = (extraction.kernels + min(rivals, 1) * len(extraction.groups)) / builders + (1 + rivals / 3) * linking
        return builds * self._tuner.measurer.mean_build_seconds + _CHECK_SECONDS + rivals * _RIVAL_SECONDS

    def _closing_seconds(self) -> float:
        return self._compiling_seconds() + _REMEASURING_SECONDS * len(self._extraction.tasks)


def other_devices(history: Sequence[Record], device: Device) -> Optional[str]:
    """Says that a job's earlier records do not count, if they are all for another target or number of threads."""
    if not history or any(record.device.target == device.target for record in history):
        return None
    theirs = history[-1].device
    is_threads = (
        replace(theirs, cores=device.cores, target=device.target).may_be(device) and theirs.cores != device.cores
    )
    other = f"--threads {theirs.cores}" if is_threads else repr(theirs.target)
    return f"the {len(history)} earlier records are for {other}, so this job only starts its search from them"


def early_end(failures: Sequence[str], tasks: int) -> str:
    """Says why a search ended with time or trials to spare. `failures` has a cause for each task that failed."""
    if not failures:
        return "every task has converged, or was tuned before on this device, so the search ends early"
    return f"the search ends early, and it failed for {len(failures)} of {tasks} tasks ({failures[0]})"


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
