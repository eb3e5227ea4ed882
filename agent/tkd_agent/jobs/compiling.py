"""Compiles a planned network for one decision after another. A kernel that two of them share is built once."""

from __future__ import annotations

import itertools
import os
import shutil
from pathlib import Path
from typing import Callable, Dict, List, NamedTuple, Optional, Tuple

from msgspec.structs import replace

from tkd_agent.engines.protocol import Decision
from tkd_agent.frontend.network import Network
from tkd_agent.graph.artifacts import Artifacts
from tkd_agent.graph.assembly import Built, Order, attach_measured, build_order, link_tuned, list_orders
from tkd_agent.jobs.preparing import GRAPH_SECONDS
from tkd_agent.measure.pool import WorkerPool
from tkd_agent.measure.stopwatch import try_kernel
from tkd_agent.measure.worker import Builder, CallFailed
from tkd_core.records.program import Program

Tell = Callable[[str], None]

_PATIENCE = 4  # times a trial's limit, for a chosen program

_Key = Tuple[str, Optional[str], Optional[Program]]  # a function, its task, and the task's program


class Compiled(NamedTuple):
    """A tuned library. Its decision lacks the programs that failed, so it says what the library really holds."""

    path: Path
    decision: Decision


class NetworkCompiler:
    """Its files lie among the network's artifacts, and replace those of an earlier run."""

    def __init__(self, workers: WorkerPool, network: Network, artifacts: Artifacts, tell: Tell) -> None:
        self._workers, self._network, self._artifacts, self._tell = workers, network, artifacts, tell
        self._built: Dict[_Key, Built] = {}
        self._numbers = itertools.count()
        self._folder = artifacts.path("kernels")
        shutil.rmtree(self._folder, ignore_errors=True)
        self._folder.mkdir()

    def compile(self, decision: Decision) -> Compiled:
        """Raises CallFailed if a kernel fails even with its fixed schedule, or the library does not link."""
        workers, path = self._workers, self._folder / f"library-{next(self._numbers)}.so"
        orders = workers.build(lambda one: one.call(list_orders, self._artifacts, decision, timeout=GRAPH_SECONDS))
        self._build([replace(order, number=next(self._numbers)) for order in orders if _key(order) not in self._built])
        kernels = [self._built[_key(order)] for order in orders]
        facts = self._network, self._artifacts, workers.device, decision, kernels, str(path)
        workers.build(lambda builder: builder.call(link_tuned, *facts, timeout=GRAPH_SECONDS))
        applied = {each.order.task for each in kernels} - {
            each.order.task for each in kernels if not each.order.program
        }
        programs = {task: program for task, program in decision.programs.items() if task in applied}
        return Compiled(path, replace(decision, programs=programs))

    def attach(self, library: Compiled, decision: Decision) -> None:
        """The decision need not be the library's own: the first picks, which were never timed, may win the contest."""
        facts = self._artifacts, self._workers.device, decision, str(library.path)
        self._workers.build(lambda builder: builder.call(attach_measured, *facts, timeout=GRAPH_SECONDS))

    def _build(self, orders: List[Order]) -> None:
        """A program may never have been tried. If it fails to build, or to launch, its task gets TVM's schedule."""
        workers = self._workers
        causes: List[str] = []

        def build(builder: Builder, order: Order) -> Built:
            limit = _PATIENCE * workers.build_limit if order.program else GRAPH_SECONDS
            try:
                return builder.call(
                    build_order, self._artifacts, workers.device, order, str(self._folder), timeout=limit
                )
            except CallFailed as failure:
                if not order.program:
                    raise
                causes.append(str(failure))
                return build(builder, replace(order, program=None))

        for order, kernel in zip(orders, workers.share_out(build, orders)):
            if (alone := kernel.alone) and workers.runs_kernels:
                try:
                    with workers.runner() as runner:
                        runner.call(try_kernel, alone, timeout=_PATIENCE * workers.build_limit)
                except CallFailed as failure:
                    causes.append(str(failure))
                    (kernel,) = workers.share_out(build, [replace(order, program=None)])
                os.unlink(alone.path)
            self._built[_key(order)] = kernel
        if causes:
            self._tell(
                f"{len(causes)} of the chosen programs failed ({causes[0]}), so their tasks have TVM's own schedules"
            )


def _key(order: Order) -> _Key:
    return order.call.function, order.task, order.program
