"""All the workers of one job: builders that work side by side, and one runner that has the machine to itself."""

from __future__ import annotations

import os
import queue
import threading
import time
import uuid
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Callable, Iterable, Iterator, List, Optional, Tuple, Type, TypeVar

from msgspec.structs import replace

from tkd_agent.board import read_board
from tkd_agent.engines import Engine, Probes
from tkd_agent.journal import Journal
from tkd_agent.machine import choose_threads, thread_environment
from tkd_agent.predictor import wants_cuda
from tkd_agent.roofline import Peak
from tkd_agent.workers.worker import CallFailed, Worker
from tkd_core import lock
from tkd_core.device import Device, is_cuda
from tkd_core.errors import InputError, TkdError

Item = TypeVar("Item")
Result = TypeVar("Result")

_MOST_BUILDERS = 6  # each holds a copy of TVM
_FAR = 64 << 20  # bytes of weights that no cache holds


class Workshop:
    device: Device
    engine: str
    probe_seconds: float  # to build a trivial kernel
    _probes: Probes

    def __init__(
        self,
        folder: Path,
        target: str,
        threads: Optional[int],
        stop: threading.Event,
        journal: Optional[Journal] = None,
    ) -> None:
        self.journal = journal or Journal()
        self.folder = folder.resolve()
        self.stop = stop
        self._target = target
        self._threads = choose_threads(threads)
        count = min(len(os.sched_getaffinity(0)), _MOST_BUILDERS)
        environment = {**thread_environment(self._threads), "TMPDIR": str(self.folder)}
        self._runner = Worker(environment, folder / "workers.log", stop, is_cuda(target))
        self._builders = [Worker(environment, folder / "workers.log", stop, wants_cuda()) for _ in range(count)]
        self._idle: queue.LifoQueue[Worker] = queue.LifoQueue()
        for builder in self._builders:
            self._idle.put(builder)
        self._background: List[Tuple[Worker, Future[Any]]] = []
        self.peak = Peak(0, 0, 0)

    def __enter__(self) -> Workshop:
        try:
            with lock.working(self.stop), ThreadPoolExecutor() as pool, must("start TVM"):
                list(pool.map(Worker.start, [self._runner, *self._builders]))
                self.engine = self._runner.call(Engine.name, timeout=60)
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

    def _probe(self) -> None:
        """Describe the device and run kernels that are known to be good, so that a broken set-up is named at once."""
        try:
            with self.runner() as runner:
                described = runner.call(Engine.describe_device, self._target, self._threads, timeout=60)
                self.device = replace(described, platform=read_board().kind)
                start = time.monotonic()
                self._probes = runner.call(Engine.build_probes, self.device, str(self.folder / "probe"), timeout=120)
                self.probe_seconds = (time.monotonic() - start) / 3
                self._time_probes(runner, _FAR)
        except CallFailed as failure:
            needs = "nvcc, the right to use the GPU" if is_cuda(self._target) else "a C compiler"
            raise InputError(
                f"the agent cannot run a trivial kernel for {self._target!r} ({failure.cause}); it needs {needs}, "
                "and a target that its own machine runs: to tune for a board, run the agent on the board"
            ) from None

    def measure_peak(self, footprint: int) -> None:
        """`peak` is the best that the probes have reached, with weights from as far away as `footprint` sends them."""
        with self.runner() as runner, must("time the device's limits"):
            self._time_probes(runner, footprint)

    def _time_probes(self, runner: Worker, footprint: int) -> None:
        kernels = [self._probes.arithmetic, self._probes.streaming, self._probes.copying]
        timed = runner.call(Engine.time_kernels, kernels, footprint, False, timeout=120)
        work = self._probes.operations, *(sum(argument.size for argument in k.arguments) for k in kernels[1:])
        rates = [amount / sorted(costs)[len(costs) // 4] for amount, costs in zip(work, timed)]
        self.peak = Peak(*map(max, rates, self.peak))

    def new_kernel_path(self) -> str:
        return str(self.folder / f"kernel-{uuid.uuid4().hex}.so")  # dlopen remembers a name

    @property
    def builders(self) -> int:
        return len(self._builders)

    def dismiss_builders(self) -> None:
        """Frees their memory."""
        for builder in self._builders:
            builder.close()

    def share_out(self, work: Callable[[Worker, Item], Result], items: Iterable[Item]) -> List[Result]:
        """Do `work` on each item, with whichever builder is free."""

        def lend(item: Item) -> Result:
            builder = self._idle.get()
            try:
                return work(builder, item)
            finally:
                self._idle.put(builder)

        with lock.working(self.stop), ThreadPoolExecutor(self.builders) as pool:
            return list(pool.map(lend, items))

    def build(self, work: Callable[[Worker], Result]) -> Result:
        """Do `work` with one builder."""
        return self.share_out(lambda builder, _: work(builder), [None])[0]

    def meanwhile(self, work: Callable[[Worker], Result]) -> Future[Result]:
        """Takes one builder from the others until `work` is done. Nothing is timed before then."""
        held = ExitStack()
        held.enter_context(lock.working(self.stop))
        builder = self._idle.get()
        held.callback(self._idle.put, builder)

        def lend() -> Result:
            with held:
                return work(builder)

        pool = ThreadPoolExecutor(1)
        self._background.append((builder, pool.submit(lend)))
        pool.shutdown(wait=False)
        return self._background[-1][1]

    def catch_up(self) -> None:
        """Wait for the work that goes on meanwhile, and raise what it raised."""
        for _, future in self._background:
            future.result()

    @contextmanager
    def runner(self) -> Iterator[Worker]:
        activity = self.journal.turn_to("waiting for the untuned build or for training")
        self.catch_up()
        with lock.timing(self.stop):
            self.journal.turn_to(activity)
            yield self._runner


@contextmanager
def must(action: str, fault: Type[TkdError] = TkdError) -> Iterator[None]:
    """For the calls that a job cannot go on without."""
    try:
        yield
    except CallFailed as failure:
        raise fault(f"could not {action}: {failure}") from None
