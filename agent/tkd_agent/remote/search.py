"""A round of search in the board's own process. The student scores here, and a builder only mutates programs."""

from __future__ import annotations

import json
import threading
from typing import Any, Callable, Dict, List, Optional, Sequence, Tuple, TypeVar

from tkd_agent.engines.protocol import Proposal, SearchRequest, Task
from tkd_agent.measure.worker import Builder, CallFailed
from tkd_agent.remote.mutation import blank_program, draw_programs, is_valid, mutate_programs
from tkd_agent.search.correction import Scored
from tkd_agent.search.cost_model import CostModel, student_at
from tkd_agent.search.guide import search_round
from tkd_agent.search.spaces import space_of
from tkd_agent.search.strategy import Effort
from tkd_core.errors import TkdError, gist
from tkd_core.hardware.device import Device
from tkd_core.ir.schedule import Step
from tkd_core.records.program import Program
from tkd_core.system import lock

T = TypeVar("T")

_PARENTS = 4  # of a population, one in so many breeds


class BoardSearch:
    """It does what `Compiler.search` does, for one job. Any thread may call it."""

    def __init__(self, stop: threading.Event) -> None:
        self._stop, self._scoring = stop, threading.Lock()
        self._headings: Dict[str, Any] = {}

    def search(
        self, builder: Builder, task: Task, device: Device, student: Optional[str], request: SearchRequest
    ) -> Proposal:
        """Raises CallFailed if the search fails, as a worker's would."""
        space = space_of(task.computation, device, task.tiled)

        def in_turn(programs: Sequence[Sequence[Step]]) -> Scored:
            with self._scoring, lock.working(self._stop):
                return student_at(str(student), task, device)(programs)

        try:
            evolution = _LentEvolution(builder, task, device, space.patience, self._headings)
            return search_round(space, evolution, in_turn if student else None, request)
        except (CallFailed, TkdError):
            raise
        except Exception as error:  # one task's search must not end the job
            raise CallFailed(gist(error)) from None


class _LentEvolution:
    """The Evolution protocol, with one call of a builder for each generation."""

    def __init__(self, builder: Builder, task: Task, device: Device, patience: float, headings: Dict[str, Any]) -> None:
        self.task, self.device, self._builder, self._patience, self._headings = (
            task,
            device,
            builder,
            patience,
            headings,
        )

    def _call(self, function: Callable[..., T], *arguments: Any) -> T:
        return self._builder.call(function, self.task, self.device, *arguments, timeout=self._patience)

    def program(self, steps: Sequence[Step]) -> Program:
        if self.task.key not in self._headings:
            self._headings[self.task.key] = json.loads(self._call(blank_program).text)[0]
        return Program.of(self._headings[self.task.key], steps)

    def unguided(self, count: int, seed: int) -> List[Program]:
        return self._call(draw_programs, count, seed)

    def breed(
        self, cost_model: CostModel, seeds: List[Program], effort: Effort, seed: int
    ) -> Tuple[List[Program], List[Program]]:
        scores: Dict[Program, float] = {}

        def fittest(programs: List[Program]) -> List[Program]:
            new = [program for program in dict.fromkeys(programs) if program not in scores]
            scores.update(zip(new, cost_model([program.steps for program in new]) if new else ()))
            return sorted(scores, key=scores.__getitem__, reverse=True)[: effort.population]

        sampled, offspring = self._call(mutate_programs, seeds, effort._replace(generations=1), seed)
        population = fittest([*seeds, *sampled, *offspring])
        for generation in range(1, effort.generations):
            parents = population[: effort.population // _PARENTS]
            _, offspring = self._call(mutate_programs, parents, Effort(effort.population, 1, 1), seed + generation)
            population = fittest(offspring)
        return sampled, population

    def is_valid(self, program: Program) -> bool:
        return self._call(is_valid, program)
