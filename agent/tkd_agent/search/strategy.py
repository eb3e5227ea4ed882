"""One round of search on one task: warm starts and descent where it has tilings, and the engine's own evolution."""

from __future__ import annotations

import itertools
from functools import lru_cache
from typing import Iterable, Iterator, List, NamedTuple, Optional, Protocol, Sequence, Set, Tuple

import numpy as np

from tkd_agent.engines.protocol import Candidate, Proposal, SearchRequest, Task
from tkd_agent.predictor import Predictor, wants_cuda
from tkd_agent.search.spaces.cpu.descent import Descent
from tkd_agent.search.spaces.cpu.steps import read_tiling, write_steps
from tkd_agent.search.spaces.cpu.tilings import Tiling, Tilings
from tkd_core.features import gpu_tiles
from tkd_core.hardware.device import Device
from tkd_core.ir.ansor import parse_steps
from tkd_core.ir.computation import Computation
from tkd_core.ir.schedule import Step
from tkd_core.records.logs import identity, program_steps
from tkd_core.system.garbage import without_collection

_DRAWN = 24  # unguided tilings, for the filter to explore among
_GPU_DRAWS = 48  # of a population each, until enough of the samples are valid
_SAME_SCORE = 0.02  # evolved programs that score this close mostly differ in nothing that matters
_LONGEST_BODY = 128  # statements
_EVOLVED_EVERY = 4  # of the proposed programs, beside the descent
_EXPLORED = "exploration"
_SHARPNESS = 4  # how strongly evolution favours high scores; at 1 it hardly climbs
_LARGEST_EXPONENT = 75  # Ansor sums the values in single precision


class Effort(NamedTuple):
    population: int
    generations: int


# Ansor spends 3 ms on each candidate besides scoring it. Beside the descent, the population is seeded and small.
ALONE, _BESIDE = Effort(64, 4), Effort(24, 2)


class CostModel(Protocol):
    def __call__(self, programs: Sequence[Sequence[Step]]) -> np.ndarray:
        """Scores of one task's programs, on the scale of twice the logarithm of speed."""


class Evolution(Protocol):
    """An engine's own search, on one task."""

    task: Task
    device: Device

    def program(self, steps: Sequence[Step]) -> str:
        """Of a tiling."""

    def unguided(self, count: int, seed: int) -> List[str]:
        """About `count`. A GPU's may be invalid."""

    def breed(
        self, cost_model: CostModel, seeds: List[str], samples: int, effort: Effort, seed: int
    ) -> Tuple[List[str], List[str]]:
        """The unguided programs that it began with besides `seeds`, and the survivors."""

    def is_valid(self, program: str) -> bool:
        """By TVM's verifier of GPU programs."""


def breeding_odds(scores: np.ndarray) -> np.ndarray:
    """Positive and increasing in the score, because both engines pick parents in proportion to it.

    The map is the same in every call, because they compare scores across calls.
    """
    return np.exp(_LARGEST_EXPONENT * np.tanh(_SHARPNESS * scores.astype(float) / _LARGEST_EXPONENT))


@lru_cache(maxsize=1)
def _predictor(student: str) -> Predictor:
    return Predictor(student, cuda=wants_cuda())


def student_model(task: Task, device: Device, student: Optional[str]) -> CostModel:
    """Or chance, with no `student`."""

    def cost_model(programs: Sequence[Sequence[Step]]) -> np.ndarray:
        if student is None:
            return np.random.random(len(programs))
        return _predictor(student).score([parse_steps(steps, task.computation) for steps in programs], device)

    return cost_model


@lru_cache(maxsize=1 << 13)
def _tiling(program: str, computation: Computation) -> Optional[Tiling]:
    return read_tiling(program_steps(program), computation)


_space = lru_cache(maxsize=256)(Tilings)


def sample(evolution: Evolution, count: int, seed: int) -> List[str]:
    """The engine's samples and tilings by turns, as the search meets both."""
    np.random.seed(seed)
    task, device, rng = evolution.task, evolution.device, np.random.default_rng(seed)
    if device.kind == "gpu":
        return list(itertools.islice(_valid_samples(evolution, seed), count))
    drawn = []
    if task.tiled:
        space = _space(task.computation, device)
        tilings = dict.fromkeys(space.draw(rng) for _ in range(count // 2))
        drawn = [evolution.program(write_steps(space, tiling)) for tiling in tilings]
    sampled = evolution.unguided(count - len(drawn), seed)
    return [program for pair in itertools.zip_longest(sampled, drawn) for program in pair if program][:count]


@without_collection()
def propose(evolution: Evolution, cost_model: CostModel, request: SearchRequest) -> Proposal:
    np.random.seed(request.seed)
    if evolution.device.kind == "gpu":
        return _propose_for_gpu(evolution, cost_model, request)
    if not evolution.task.tiled:
        return _evolve(evolution, cost_model, request, request.parents, ALONE) if request.evolve else Proposal([], [])
    tiled = _descend(evolution, cost_model, request)
    if not request.evolve:
        return tiled
    seeds = request.parents + [candidate.program for candidate in tiled.best[:8]]
    evolved = _evolve(evolution, cost_model, request, seeds, _BESIDE if request.descend else ALONE)
    offered = {identity(candidate.program) for candidate in tiled.best}
    others = [candidate for candidate in evolved.best if identity(candidate.program) not in offered]
    best = list(tiled.best)
    for number, candidate in enumerate(others, 1):
        best.insert(number * _EVOLVED_EVERY - 1, candidate)
    if not request.descend:
        best.sort(key=lambda candidate: -candidate.score)
    return Proposal(best, tiled.sampled + evolved.sampled)


def likely_to_launch(evolution: Evolution, programs: Sequence[Sequence[Step]]) -> np.ndarray:
    task, device = evolution.task, evolution.device
    element_bytes = min(np.dtype(argument.dtype).itemsize for argument in task.arguments)
    return gpu_tiles.likely_to_launch(
        [parse_steps(steps, task.computation) for steps in programs], device, element_bytes
    )


def _valid_samples(evolution: Evolution, seed: int) -> Iterator[str]:
    seen: Set[str] = set()
    for attempt in range(_GPU_DRAWS):
        programs = [program for program in evolution.unguided(1, seed + attempt) if program not in seen]
        seen.update(programs)
        likely = itertools.compress(programs, likely_to_launch(evolution, list(map(program_steps, programs))))
        yield from (program for program in likely if evolution.is_valid(program))


def _propose_for_gpu(evolution: Evolution, cost_model: CostModel, request: SearchRequest) -> Proposal:
    """Evolution breeds from what is likely to launch. Only its finalists are lowered, for TVM's verifier."""

    def wary(programs: Sequence[Sequence[Step]]) -> np.ndarray:
        return np.where(likely_to_launch(evolution, programs), cost_model(programs), -np.inf)

    def valid(candidates: Iterable[Candidate], count: int) -> List[Candidate]:
        return list(itertools.islice((c for c in candidates if evolution.is_valid(c.program)), count))

    evolved = _evolve(evolution, wary, request, request.parents, ALONE)
    best = valid(evolved.best, request.wanted) or valid(evolved.sampled, request.wanted)
    drawn = [evolved.sampled[n] for n in np.random.permutation(len(evolved.sampled))]
    return Proposal(best, valid(drawn, request.wanted // 2) if request.parents else [])


def _descend(evolution: Evolution, cost_model: CostModel, request: SearchRequest) -> Proposal:
    task, device = evolution.task, evolution.device
    space, rng = _space(task.computation, device), np.random.default_rng(request.seed)

    def tilings(programs: List[str]) -> List[Tiling]:
        return list(filter(None, (_tiling(program, task.computation) for program in programs)))

    def candidate(tiling: Tiling, origin: str) -> Candidate:
        return Candidate(evolution.program(write_steps(space, tiling)), descent.scores[tiling], origin)

    descent = Descent(
        space,
        lambda some: cost_model([write_steps(space, t) for t in some]),
        tilings(request.measured),
        request.prune,
        rng,
    )
    warm = [(_tiling(source.program, source.computation), source.vector_bytes) for source in request.sources]
    fitted = [tiling for source, width in warm if source for tiling in space.fit(source, width)]
    parents = [space.fit(parent, device.vector_bytes, 1)[0] for parent in tilings(request.parents)]
    starts = descent.ranked(fitted or ([] if parents else space.plain()))
    sources = [descent.hopeful(starts, parents[0]) if parents else starts]
    if request.descend:
        sources.append(descent.walk(parents[:2] + starts[:2]))
        sources[1:1] = descent.around(parents[0]) if parents else []
    best = descent.in_turn(sources)
    drawn = descent.in_turn([[t] for t in descent.ranked(space.draw(rng) for _ in range(_DRAWN))]) if parents else []
    origins = dict.fromkeys(starts, "the library" if fitted else "a plain tiling")
    return Proposal([candidate(t, origins.get(t, "descent")) for t in best], [candidate(t, _EXPLORED) for t in drawn])


def _evolve(
    evolution: Evolution, cost_model: CostModel, request: SearchRequest, seeds: List[str], effort: Effort
) -> Proposal:
    task, device, measured = evolution.task, evolution.device, set(map(identity, request.measured))

    def scored(programs: List[str], origin: str = "") -> List[Candidate]:
        scores = cost_model(list(map(program_steps, programs)))
        candidates = [Candidate(each, float(score), origin) for each, score in zip(programs, scores) if score > -np.inf]
        return sorted(candidates, key=lambda candidate: -candidate.score)

    def is_worth_building(program: str) -> bool:
        nests = parse_steps(program_steps(program), task.computation).nests
        slow_to_build = request.prune and device.kind == "cpu" and any(nest.unrolled > _LONGEST_BODY for nest in nests)
        return identity(program) not in measured and not slow_to_build

    def unmeasured(programs: List[str], origin: str) -> List[Candidate]:
        return scored(list(filter(is_worth_building, programs)), origin)

    # A task with no good program yet needs a wide start; later the seeds carry the search.
    samples = effort.population // 2 if seeds else 2 * effort.population
    if device.kind == "gpu":  # ten or twenty are drawn for each that could launch
        samples //= 4
    sampled, survivors = evolution.breed(cost_model, seeds, samples, effort, request.seed)
    taken, best = [parent.score for parent in scored(request.parents)], []
    for candidate in unmeasured(survivors, "evolution"):
        if not request.prune or all(abs(candidate.score - score) > _SAME_SCORE for score in taken):
            best.append(candidate)
            taken.append(candidate.score)
    return Proposal(best, unmeasured(sampled, _EXPLORED))
