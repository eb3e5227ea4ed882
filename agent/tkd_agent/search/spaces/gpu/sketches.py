"""The engine's own programs for a GPU, less those that could not launch."""

from __future__ import annotations

import itertools
from typing import Iterable, Iterator, List, Sequence, Set

import numpy as np

from tkd_agent.engines.protocol import Candidate, Proposal, SearchRequest
from tkd_agent.search import strategy
from tkd_agent.search.cost_model import CostModel
from tkd_agent.search.strategy import Effort, Evolution
from tkd_core.features import gpu_tiles
from tkd_core.ir.ansor import parse_steps
from tkd_core.ir.schedule import Step
from tkd_core.records.program import Program

_DRAWS = 48  # of a population each, until enough of the samples are valid
_DEARER_SAMPLES = 4  # than a CPU's, since ten or twenty are drawn for each that could launch


def likely_to_launch(evolution: Evolution, programs: Sequence[Sequence[Step]]) -> np.ndarray:
    """Judges each program by its steps alone, which takes far less time than TVM's verifier."""
    computation = evolution.task.computation
    element_bytes = min(np.dtype(operation.dtype).itemsize for operation in computation if not operation.cost)
    schedules = [parse_steps(steps, computation) for steps in programs]
    return gpu_tiles.likely_to_launch(schedules, evolution.device, element_bytes)


def sample(evolution: Evolution, count: int, seed: int) -> List[Program]:
    """Draws up to `count` programs that TVM's verifier accepts."""
    return list(itertools.islice(_valid_samples(evolution, seed), count))


def evolve(
    evolution: Evolution, cost_model: CostModel, request: SearchRequest, seeds: List[Program], effort: Effort
) -> Proposal:
    """Evolution breeds from what is likely to launch. Only its finalists are lowered, for TVM's verifier."""

    def wary(programs: Sequence[Sequence[Step]]) -> np.ndarray:
        return np.where(likely_to_launch(evolution, programs), cost_model(programs), -np.inf)

    def valid(candidates: Iterable[Candidate], count: int) -> List[Candidate]:
        return list(itertools.islice((each for each in candidates if evolution.is_valid(each.program)), count))

    effort = effort._replace(samples=effort.samples // _DEARER_SAMPLES)
    evolved = strategy.evolve(evolution, wary, request, seeds, effort)
    best = valid(evolved.best, request.wanted) or valid(evolved.sampled, request.wanted)
    drawn = [evolved.sampled[n] for n in np.random.permutation(len(evolved.sampled))]
    return Proposal(best, valid(drawn, request.wanted // 2) if request.parents else [])


def _valid_samples(evolution: Evolution, seed: int) -> Iterator[Program]:
    seen: Set[Program] = set()
    for attempt in range(_DRAWS):
        programs = [program for program in evolution.unguided(1, seed + attempt) if program not in seen]
        seen.update(programs)
        likely = itertools.compress(programs, likely_to_launch(evolution, [program.steps for program in programs]))
        yield from filter(evolution.is_valid, likely)
