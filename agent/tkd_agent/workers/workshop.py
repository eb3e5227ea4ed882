"""All the workers of one job: builders that work side by side, and one runner that has the machine to itself."""

from __future__ import annotations

import os
import queue
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Callable, Iterable, Iterator, List, Optional, TypeVar

from tkd_agent.engines import Engine
from tkd_agent.machine import choose_threads, thread_environment
from tkd_agent.workers.worker import CallFailed, Worker
from tkd_core import lock
from tkd_core.device import Device
from tkd_core.errors import TkdError

Item = TypeVar("Item")
Result = TypeVar("Result")

_MOST_BUILDERS = 6  # each holds a copy of TVM


class Workshop:
    device: Device
    engine: str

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
                self.device = self._runner.call(Engine.describe_device, self._target, self._threads, timeout=60)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.dismiss_builders()
        self._runner.close()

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
