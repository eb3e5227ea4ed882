"""All the workers of one job: builders that work side by side, and one runner that has the machine to itself."""

from __future__ import annotations

import os
import queue
import threading
import uuid
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Callable, Iterable, Iterator, List, Optional, Tuple, Type, TypeVar

from msgspec.structs import replace
from typing_extensions import Self

from tkd_agent.engines.installed import tvm_version
from tkd_agent.engines.protocol import Compiler, Probes
from tkd_agent.graph.executable import CPU, CUDA, OPENCL
from tkd_agent.hardware.board import read_board
from tkd_agent.hardware.cpu import choose_threads, tvm_environment
from tkd_agent.hardware.memory import builders_that_fit
from tkd_agent.jobs.profiler import Profiler
from tkd_agent.measure.stopwatch import time_kernels
from tkd_agent.measure.worker import Builder, CallFailed, Worker
from tkd_agent.predictor import wants_cuda
from tkd_agent.runtime.binding import Limits
from tkd_agent.runtime.gpus import find_gpu
from tkd_agent.runtime.systems import System, environment_for
from tkd_agent.runtime.toolchain import runtime_object
from tkd_agent.search.roofline import LAUNCH_SECONDS, Peak
from tkd_core.errors import InputError, TkdError, gist
from tkd_core.hardware.device import Device, backend_of
from tkd_core.system import lock

Item = TypeVar("Item")
Result = TypeVar("Result")

_MOST_BUILDERS = 6  # each holds a copy of TVM
_FAR = 64 << 20  # bytes of weights that no cache holds


class WorkerPool:
    """Entering it starts the workers, describes the device and measures its peak. Leaving it kills them.

    It has a builder for each core, as far as they fit in memory beside a model with `weight_bytes`. With a `system`,
    they build for that one.
    """

    device: Device
    engine: str
    gpu: Optional[Limits] = None
    probe_seconds: float  # to build a trivial kernel
    builds_elsewhere = False  # so that kernels can be timed while others are built
    runs_kernels = True  # the device is this machine's
    _probes: Probes

    def __init__(
        self,
        folder: Path,
        target: str,
        threads: Optional[int],
        stop: threading.Event,
        profiler: Optional[Profiler] = None,
        weight_bytes: int = 0,
        system: Optional[System] = None,
    ) -> None:
        self.profiler = profiler or Profiler()
        self.folder = folder.resolve()
        self.stop = stop
        self._target, self._backend = target, backend_of(target)
        self._threads = choose_threads(threads)
        count = builders_that_fit(min(len(os.sched_getaffinity(0)), _MOST_BUILDERS), weight_bytes)
        environment = {**tvm_environment(self._threads), "TMPDIR": str(self.folder), **environment_for(system)}
        log, builds_on_gpu = folder / "workers.log", wants_cuda() or self._backend == CUDA
        self._runner = Worker(environment, log, stop, gpu=self._backend != CPU)
        self._builders = [Worker(environment, log, stop, builds_on_gpu, bool(tvm_version())) for _ in range(count)]
        self._idle: queue.LifoQueue[Worker] = queue.LifoQueue()
        for builder in self._builders:
            self._idle.put(builder)
        self._background: List[Tuple[Worker, Future[Any]]] = []
        self.peak = Peak(0, 0, 0)

    def __enter__(self) -> Self:
        try:
            if self._backend != CPU:  # first, since a missing driver need not wait for TVM
                with must(f"look for a device for --target {self._backend}", InputError):
                    self.gpu = self._find_gpu()
            with must("start TVM"):
                self._start()
            self._probe()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        for builder, future in self._background:
            while wait([future], timeout=0.02).not_done:
                builder.kill()
        self.dismiss_builders()
        self._runner.close()

    def _find_gpu(self) -> Optional[Limits]:
        return self._runner.call(find_gpu, self._backend, str(self.folder), timeout=120)

    def _start(self) -> None:
        with lock.working(self.stop), ThreadPoolExecutor() as pool:
            started = pool.map(Worker.start, [self._runner, *self._builders])
            self._compile_runtime()
            list(started)
            self.engine = self._builders[0].call(Compiler.name, timeout=60)

    def _compile_runtime(self) -> None:
        try:
            runtime_object(self._backend, self.folder)
        except RuntimeError as error:
            raise InputError(
                f"the agent's C compiler fails on TKD's runtime ({gist(error)}); install gcc and libc6-dev, or set CC"
            ) from None

    def _probe(self) -> None:
        """Describes the device, and runs kernels that are known to be good, so a broken set-up is named at once."""

        def build(builder: Builder) -> None:
            self.device = self._describe(builder)
            self._probes = builder.call(Compiler.build_probes, self.device, str(self.folder / "probe"), timeout=120)
            self.probe_seconds = builder.last_seconds / 3

        try:
            self.build(build)
            with self.runner() as runner:
                self._time_probes(runner, _FAR)
        except CallFailed as failure:
            needs = "a working driver" if self.gpu else "a C compiler"
            raise InputError(
                f"the agent cannot run a trivial kernel for {self._target!r} ({failure}); it needs {needs}, "
                "and a target that its own machine runs: to tune for a board, run the agent on the board, "
                "or use `tkd compile --board`"
            ) from None

    def _describe(self, builder: Builder) -> Device:
        described = builder.call(Compiler.describe_device, self._target, self._threads, self.gpu, timeout=60)
        return replace(described, platform=read_board().kind)

    @property
    def build_limit(self) -> float:
        """One program gets this many seconds. They follow the machine, since a board builds ten times slower."""
        return max(15.0, 100 * self.probe_seconds)

    def compiling_seconds(self, kernels: int) -> float:
        """Returns what the runner may need to load so many kernels, which an OpenCL driver compiles then."""
        return kernels * self.build_limit if self._backend == OPENCL else 0.0

    def measure_peak(self, footprint: int) -> None:
        """`peak` is the best that the probes have reached, with weights from as far away as `footprint` sends them."""
        with self.runner() as runner, must("time the device's limits"):
            self._time_probes(runner, footprint)

    def _time_probes(self, runner: Worker, footprint: int) -> None:
        kernels = [self._probes.arithmetic, self._probes.streaming, self._probes.copying]
        timed = runner.call(time_kernels, kernels, footprint, False, timeout=120)
        work = self._probes.operations, *(sum(argument.size for argument in k.arguments) for k in kernels[1:])
        rates = [amount / sorted(costs)[len(costs) // 4] for amount, costs in zip(work, timed)]
        self.peak = Peak._make([*map(max, rates, self.peak), LAUNCH_SECONDS[self.device.kind]])

    def new_kernel_path(self) -> str:
        return str(self.folder / f"kernel-{uuid.uuid4().hex}.so")  # dlopen remembers a name

    @property
    def builders(self) -> int:
        return len(self._builders)

    def dismiss_builders(self) -> None:
        """Frees their memory."""
        for builder in self._builders:
            builder.close()

    def share_out(self, work: Callable[[Builder, Item], Result], items: Iterable[Item]) -> List[Result]:
        """Does `work` on each item, with whichever builder is free."""

        def with_builder(item: Item) -> Result:
            builder = self._idle.get()
            try:
                return work(builder, item)
            finally:
                self._idle.put(builder)

        with lock.working(self.stop), ThreadPoolExecutor(self.builders) as pool:
            return list(pool.map(with_builder, items))

    def build(self, work: Callable[[Builder], Result]) -> Result:
        """Does `work` with one builder."""
        return self.share_out(lambda builder, _: work(builder), [None])[0]

    def meanwhile(self, work: Callable[[Builder], Result]) -> Future[Result]:
        """Takes one builder from the others until `work` is done. Nothing is timed before then."""
        held = ExitStack()
        held.enter_context(lock.working(self.stop))
        builder = self._idle.get()
        held.callback(self._idle.put, builder)

        def with_builder() -> Result:
            with held:
                return work(builder)

        pool = ThreadPoolExecutor(1)
        self._background.append((builder, pool.submit(with_builder)))
        pool.shutdown(wait=False)
        return self._background[-1][1]

    def catch_up(self) -> None:
        """Waits for the work that goes on meanwhile, and raises what it raised."""
        for _, future in self._background:
            future.result()

    @contextmanager
    def runner(self, alone: bool = True) -> Iterator[Worker]:
        """Gives the runner. If it is to be `alone`, nothing else of TKD's works on this machine meanwhile."""
        activity = self.profiler.turn_to("waiting for the untuned build or for training")
        self.catch_up()
        with (lock.timing if alone else lock.working)(self.stop):
            self.profiler.turn_to(activity)
            yield self._runner


@contextmanager
def must(action: str, fault: Type[TkdError] = TkdError) -> Iterator[None]:
    """Turns the failure of a call that a job cannot go on without into an error for the user."""
    try:
        yield
    except CallFailed as failure:
        raise fault(f"could not {action}: {failure}") from None
