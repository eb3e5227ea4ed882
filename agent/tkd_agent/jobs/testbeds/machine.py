"""The agent's own machine: the engine samples the programs, and they are built and timed."""

from __future__ import annotations

from typing import Callable, List, Sequence

from tkd_agent.engines.protocol import Compiler, Task
from tkd_agent.frontend.network import Network
from tkd_agent.jobs.preparing import distinct_tasks
from tkd_agent.measure.best import BestPrograms
from tkd_agent.measure.measurer import Measurer
from tkd_agent.measure.pool import WorkerPool
from tkd_agent.measure.worker import Builder, CallFailed
from tkd_agent.search.spaces import space_of
from tkd_core.costmodel.metrics import POOL
from tkd_core.errors import InputError
from tkd_core.records.logs import Record, unmeasured_record

FOOTPRINT = 32 << 20  # the weights of a middling network


class Machine:
    """The Testbed on the tasks of some networks, with real workers."""

    def __init__(self, workers: WorkerPool, networks: Sequence[Network], history: Sequence[Record], seed: int) -> None:
        self.device = workers.device
        self._workers, self._seed = workers, seed
        self._measurer = Measurer(workers, BestPrograms(history), FOOTPRINT)
        self._tasks = {task.key: task for task in distinct_tasks(workers, networks)}
        if not self._tasks:
            raise InputError("the models have no task to learn from; give one with convolutions or matrix products")

    def pools(self) -> List[List[Record]]:
        return self._workers.share_out(self._sample, self._tasks.values())

    def measure(self, programs: Sequence[Record], keep: Callable[[Record], None], deadline: float) -> None:
        self._measurer.measure([(self._tasks[record.task], record.program) for record in programs], keep, deadline)

    def _sample(self, builder: Builder, task: Task) -> List[Record]:
        seconds = 1.5 * space_of(task.computation, self.device, task.tiled).patience
        try:
            programs = builder.call(Compiler.sample, task, self.device, POOL, self._seed, timeout=seconds)
        except CallFailed:
            return []  # one task that cannot be sampled takes nothing from the others
        return [unmeasured_record(self.device, task.computation, program) for program in programs]
