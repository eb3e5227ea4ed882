"""All the workers of one job: builders that work side by side, and one runner that has the machine to itself."""

from __future__ import annotations

import os
import queue
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Callable, Iterable, Iterator, List, Optional, TypeVar

from tkd_agent.engines import Engine
from tkd_agent.machine import choose_threads, thread_environment
from tkd_agent.workers.worker import CallFailed, Worker
from tkd_core import lock
from tkd_core.device import Device
from tkd_core.errors import InputError, TkdError

Item = TypeVar("Item")
Result = TypeVar("Result")

_MOST_BUILDERS = 6  # each holds a copy of TVM


class Workshop:
    device: Device
    engine: str
    probe_seconds: float  # to build a trivial kernel

    def __init__(self, folder: Path, target: str, threads: Optional[int], stop: threading.Event) -> None:
        self.folder = folder.resolve()
        self.stop = stop
        self._target = target
        self._threads = choose_threads(threads)
        count = min(len(os.sched_getaffinity(0)), _MOST_BUILDERS)
        environment = {**thread_environment(self._threads), "TMPDIR": str(self.folder)}
        self._runner, *self._builders = (Worker(environment, folder / "workers.log", stop) for _ in range(count + 1))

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
        self.dismiss_builders()
        self._runner.close()

    def _probe(self) -> None:
        """Describe the device and run a kernel that is known to be good, so that a broken set-up is named at once."""
        try:
            with self.runner() as runner:
                self.device = runner.call(Engine.describe_device, self._target, self._threads, timeout=60)
                start = time.monotonic()
                kernel = runner.call(Engine.build_probe, self.device, self.new_kernel_path(), timeout=120)
                self.probe_seconds = time.monotonic() - start
                runner.call(Engine.time_kernel, kernel, None, timeout=60)
        except CallFailed as failure:
            cause = failure.cause.partition(" -o ")[0]  # the linker's command line is long
            raise InputError(
                f"the agent cannot run a trivial kernel for {self._target!r} ({cause}); it needs a C compiler, "
                "and a target that its own machine runs: to tune for a board, run the agent on the board"
            ) from None
        os.unlink(kernel.path)

    def new_kernel_path(self) -> str:
        return str(self.folder / f"kernel-{uuid.uuid4().hex}.so")  # dlopen remembers a name

    @property
    def builders(self) -> int:
        return len(self._builders)

    def dismiss_builders(self, keep: int = 0) -> None:
        """Frees their memory. Those that are kept are the next to get work."""
        for builder in self._builders[: self.builders - keep]:
            builder.close()

    def share_out(self, work: Callable[[Worker, Item], Result], items: Iterable[Item]) -> List[Result]:
        """Do `work` on each item, with whichever builder is free."""
        idle: queue.LifoQueue[Worker] = queue.LifoQueue()
        for builder in self._builders:
            idle.put(builder)

        def lend(item: Item) -> Result:
            builder = idle.get()
            try:
                return work(builder, item)
            finally:
                idle.put(builder)

        with lock.working(self.stop), ThreadPoolExecutor(self.builders) as pool:
            return list(pool.map(lend, items))

    @contextmanager
    def runner(self) -> Iterator[Worker]:
        with lock.timing(self.stop):
            yield self._runner


@contextmanager
def must(action: str) -> Iterator[None]:
    """For the calls that a job cannot go on without."""
    try:
        yield
    except CallFailed as failure:
        raise TkdError(f"could not {action}: {failure}") from None
