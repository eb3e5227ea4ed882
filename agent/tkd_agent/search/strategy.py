"""The engine's own evolutionary search, which every search space can call on."""

from __future__ import annotations

from typing import Callable, List, NamedTuple, Protocol, Sequence, Tuple

import numpy as np

from tkd_agent.engines.protocol import Candidate, Proposal, SearchRequest, Task
from tkd_agent.search.cost_model import CostModel
from tkd_core.hardware.device import Device
from tkd_core.ir.schedule import Step
from tkd_core.records.program import Program

EXPLORED = "exploration"  # the origin of an unguided program
UNSCORED = "a variant"  # that of one which differs from a good one in a way that the student cannot see

_SAME_SCORE = 0.02  # evolved programs that score this close mostly differ in nothing that matters


class Effort(NamedTuple):
    """The size of one evolution. It begins with `samples` unguided programs, besides its seeds."""

    population: int
    generations: int
    samples: int

    @classmethod
    def starting_from(cls, seeds: Sequence[Program], population: int = 64, generations: int = 4) -> Effort:
        """A task with no good program yet needs a wide start. Later, the seeds carry the search."""
        return cls(population, generations, population // 2 if seeds else 2 * population)


class Evolution(Protocol):
    """An engine's own search on one task. It lives in a builder, since it needs TVM."""

    task: Task
    device: Device

    def program(self, steps: Sequence[Step]) -> Program:
        """Returns the program of this task that has the steps of a tiling."""

    def unguided(self, count: int, seed: int) -> List[Program]:
        """Draws about `count` programs with no cost model. On a GPU, some may be invalid."""

    def breed(
        self, cost_model: CostModel, seeds: List[Program], effort: Effort, seed: int
    ) -> Tuple[List[Program], List[Program]]:
        """Runs one evolution. Returns the unguided programs that it began with, and then the survivors."""

    def is_valid(self, program: Program) -> bool:
        """Asks TVM's verifier whether a GPU program keeps to the device's limits. This lowers the program."""


def evolve(
    evolution: Evolution,
    cost_model: CostModel,
    request: SearchRequest,
    seeds: List[Program],
    effort: Effort,
    is_worth_building: Callable[[Program], bool] = lambda _: True,
) -> Proposal:
    """Proposes the survivors of one evolution, best first, less those that were measured or are near-duplicates."""
    measured = {program.identity for program in request.measured}

    def scored(programs: List[Program], origin: str = "") -> List[Candidate]:
        scores = cost_model([program.steps for program in programs])
        candidates = [Candidate(each, float(score), origin) for each, score in zip(programs, scores) if score > -np.inf]
        return sorted(candidates, key=lambda candidate: -candidate.score)

    def unmeasured(programs: List[Program], origin: str) -> List[Candidate]:
        return scored([each for each in programs if each.identity not in measured and is_worth_building(each)], origin)

    sampled, survivors = evolution.breed(cost_model, seeds, effort, request.seed)
    taken, best = [parent.score for parent in scored(request.parents)], []
    for candidate in unmeasured(survivors, "evolution"):
        if not request.prune or all(abs(candidate.score - score) > _SAME_SCORE for score in taken):
            best.append(candidate)
            taken.append(candidate.score)
    return Proposal(best, unmeasured(sampled, EXPLORED))
