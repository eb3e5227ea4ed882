"""One round of search on one task: donors and descent where it has tilings, and Ansor's evolution."""

from __future__ import annotations

import itertools
import json
from functools import lru_cache
from typing import Any, Iterable, Iterator, List, Optional, Protocol, Sequence, Set

import numpy as np
import tvm
from tvm import auto_scheduler

from tkd_agent.engines import Candidate, Leads, Proposal, Task
from tkd_agent.engines.ansor.cost_model import breeding_odds, read_state, write_program
from tkd_agent.engines.ansor.gpu import limits
from tkd_agent.engines.ansor.graph.tasks import packs
from tkd_agent.engines.ansor.kernels import layout_option
from tkd_agent.engines.ansor.template import read_tiling, write_steps
from tkd_agent.predictor import Predictor, wants_cuda
from tkd_agent.tiling.descent import Descent
from tkd_agent.tiling.space import Space, Tiling
from tkd_core.ansor import parse_steps
from tkd_core.computation import Computation
from tkd_core.device import Device
from tkd_core.features import gpu_tiles
from tkd_core.garbage import without_collection
from tkd_core.records import identity, program_steps
from tkd_core.schedule import Step

# Ansor spends 3 ms on each candidate besides scoring it. Beside the descent, its population is seeded and small.
_ALONE, _BESIDE = (64, 4), (24, 2)  # population and generations
_DRAWN = 24  # unguided tilings, for the filter to explore among
_GPU_DRAWS = 48  # of a population each, until enough of the samples are valid
_SAME_SCORE = 0.02  # evolved programs that score this close mostly differ in nothing that matters
_LONGEST_BODY = 128  # statements
_EVOLVED_EVERY = 4  # of the proposed programs, beside the descent
_EXPLORED = "exploration"


class Judge(Protocol):
    def __call__(self, programs: Sequence[Sequence[Step]]) -> np.ndarray:
        """Scores of one task's programs, on the scale of twice the logarithm of speed."""


@lru_cache(maxsize=1)
def _predictor(student: str) -> Predictor:
    return Predictor(student, cuda=wants_cuda())


def student_judge(task: Task, device: Device, student: Optional[str]) -> Judge:
    """Or chance, with no `student`."""

    def judge(programs: Sequence[Sequence[Step]]) -> np.ndarray:
        if student is None:
            return np.random.random(len(programs))
        return _predictor(student).score([parse_steps(steps, task.computation) for steps in programs], device)

    return judge


class _Judged(auto_scheduler.cost_model.cost_model.PythonBasedModel):
    def __init__(self, judge: Judge) -> None:
        super().__init__()
        self._judge = judge

    def predict(self, task: Any, states: Any) -> np.ndarray:
        return breeding_odds(self._judge([program_steps(write_program(task, state)) for state in states]))


@lru_cache(maxsize=256)
def search_task(task: Task, device: Device) -> Any:
    auto_scheduler.workload_registry.register_workload_tensors(task.key, list(tvm.ir.load_json(task.definition)))
    target = tvm.target.Target(device.target)
    on_gpu = device.kind == "gpu"
    return auto_scheduler.SearchTask(
        workload_key=task.key,
        target=target,
        hardware_params=limits.hardware(device)
        if on_gpu
        else auto_scheduler.HardwareParams(device.cores, target=target),
        layout_rewrite_option=layout_option(packs(task.computation)),
    )


@lru_cache(maxsize=256)
def _heading(task: Task, device: Device) -> Any:
    found = search_task(task, device)
    return json.loads(write_program(found, found.compute_dag.get_init_state().state_object))[0]


def program_of(task: Task, device: Device, steps: Sequence[Step]) -> str:
    return json.dumps([_heading(task, device), [[], steps]])


@lru_cache(maxsize=1 << 13)
def _tiling(program: str, computation: Computation) -> Optional[Tiling]:
    return read_tiling(program_steps(program), computation)


_space = lru_cache(maxsize=256)(Space)


def _policy(task: Any, judge: Judge, samples: int, size: Sequence[int], seed: int) -> Any:
    population, generations = size
    parameters = {
        "evolutionary_search_population": population,
        "evolutionary_search_num_iters": generations,
        "sample_init_min_population": samples,
    }
    return auto_scheduler.SketchPolicy(task, _Judged(judge), parameters, seed=seed + 1, verbose=0)


def sample(task: Task, device: Device, count: int, seed: int) -> List[str]:
    """Ansor's samples and tilings by turns, as the search meets both."""
    np.random.seed(seed)
    rng = np.random.default_rng(seed)
    if device.kind == "gpu":
        return list(itertools.islice(_valid_samples(task, device, seed), count))
    drawn = []
    if task.tiled:
        space = _space(task.computation, device)
        tilings = dict.fromkeys(space.draw(rng) for _ in range(count // 2))
        drawn = [program_of(task, device, write_steps(space, tiling)) for tiling in tilings]
    sampled = unguided(task, device, count - len(drawn), seed)
    return [program for pair in itertools.zip_longest(sampled, drawn) for program in pair if program][:count]


@without_collection()
def propose(task: Task, device: Device, judge: Judge, leads: Leads) -> Proposal:
    np.random.seed(leads.seed)
    if device.kind == "gpu":
        return _propose_for_gpu(task, device, judge, leads)
    if not task.tiled:
        return _evolve(task, device, judge, leads, leads.parents, _ALONE) if leads.evolve else Proposal([], [])
    tiled = _descend(task, device, judge, leads)
    if not leads.evolve:
        return tiled
    seeds = leads.parents + [candidate.program for candidate in tiled.best[:8]]
    evolved = _evolve(task, device, judge, leads, seeds, _BESIDE if leads.descend else _ALONE)
    offered = {identity(candidate.program) for candidate in tiled.best}
    others = [candidate for candidate in evolved.best if identity(candidate.program) not in offered]
    best = list(tiled.best)
    for number, candidate in enumerate(others, 1):
        best.insert(number * _EVOLVED_EVERY - 1, candidate)
    if not leads.descend:
        best.sort(key=lambda candidate: -candidate.score)
    return Proposal(best, tiled.sampled + evolved.sampled)


def likely_to_launch(task: Task, device: Device, programs: Sequence[Sequence[Step]]) -> np.ndarray:
    element_bytes = min(np.dtype(argument.dtype).itemsize for argument in task.arguments)
    return gpu_tiles.likely_to_launch(
        [parse_steps(steps, task.computation) for steps in programs], device, element_bytes
    )


def is_valid(task: Task, device: Device, program: str) -> bool:
    return limits.is_valid(search_task(task, device).compute_dag, read_state(program), device)


def unguided(task: Task, device: Device, count: int, seed: int) -> List[str]:
    found = search_task(task, device)
    policy = _policy(found, student_judge(task, device, None), count, _ALONE, seed)
    return [write_program(found, state) for state in policy.sample_initial_population()]


def _valid_samples(task: Task, device: Device, seed: int) -> Iterator[str]:
    seen: Set[str] = set()
    for attempt in range(_GPU_DRAWS):
        programs = [program for program in unguided(task, device, 1, seed + attempt) if program not in seen]
        seen.update(programs)
        likely = itertools.compress(programs, likely_to_launch(task, device, list(map(program_steps, programs))))
        yield from (program for program in likely if is_valid(task, device, program))


def _propose_for_gpu(task: Task, device: Device, judge: Judge, leads: Leads) -> Proposal:
    """Evolution breeds from what is likely to launch. Only its finalists are lowered, for TVM's verifier."""

    def wary(programs: Sequence[Sequence[Step]]) -> np.ndarray:
        return np.where(likely_to_launch(task, device, programs), judge(programs), -np.inf)

    def valid(candidates: Iterable[Candidate], count: int) -> List[Candidate]:
        return list(itertools.islice((c for c in candidates if is_valid(task, device, c.program)), count))

    evolved = _evolve(task, device, wary, leads, leads.parents, _ALONE)
    best = valid(evolved.best, leads.wanted) or valid(evolved.sampled, leads.wanted)
    drawn = [evolved.sampled[n] for n in np.random.permutation(len(evolved.sampled))]
    return Proposal(best, valid(drawn, leads.wanted // 2) if leads.parents else [])


def _descend(task: Task, device: Device, judge: Judge, leads: Leads) -> Proposal:
    space, rng = _space(task.computation, device), np.random.default_rng(leads.seed)

    def tilings(programs: List[str]) -> List[Tiling]:
        return list(filter(None, (_tiling(program, task.computation) for program in programs)))

    def candidate(tiling: Tiling, origin: str) -> Candidate:
        return Candidate(program_of(task, device, write_steps(space, tiling)), descent.scores[tiling], origin)

    descent = Descent(
        space, lambda some: judge([write_steps(space, t) for t in some]), tilings(leads.measured), leads.frugal, rng
    )
    lent = [(_tiling(donor.program, donor.computation), donor.vector_bytes) for donor in leads.donors]
    fitted = [tiling for donor, width in lent if donor for tiling in space.fit(donor, width)]
    parents = [space.fit(parent, device.vector_bytes, 1)[0] for parent in tilings(leads.parents)]
    starts = descent.ranked(fitted or ([] if parents else space.plain()))
    sources = [descent.hopeful(starts, parents[0]) if parents else starts]
    if leads.descend:
        sources.append(descent.walk(parents[:2] + starts[:2]))
        sources[1:1] = descent.around(parents[0]) if parents else []
    best = descent.in_turn(sources)
    drawn = descent.in_turn([[t] for t in descent.ranked(space.draw(rng) for _ in range(_DRAWN))]) if parents else []
    origins = dict.fromkeys(starts, "the library" if fitted else "a plain tiling")
    return Proposal([candidate(t, origins.get(t, "descent")) for t in best], [candidate(t, _EXPLORED) for t in drawn])


def _evolve(task: Task, device: Device, judge: Judge, leads: Leads, seeds: List[str], size: Sequence[int]) -> Proposal:
    found, measured = search_task(task, device), set(map(identity, leads.measured))

    def scored(programs: List[str], origin: str = "") -> List[Candidate]:
        scores = judge(list(map(program_steps, programs)))
        candidates = [Candidate(each, float(score), origin) for each, score in zip(programs, scores) if score > -np.inf]
        return sorted(candidates, key=lambda candidate: -candidate.score)

    def is_worth_building(program: str) -> bool:
        nests = parse_steps(program_steps(program), task.computation).nests
        slow_to_build = leads.frugal and device.kind == "cpu" and any(nest.unrolled > _LONGEST_BODY for nest in nests)
        return identity(program) not in measured and not slow_to_build

    def unmeasured(states: Any, origin: str) -> List[Candidate]:
        return scored(list(filter(is_worth_building, (write_program(found, state) for state in states))), origin)

    # A task with no good program yet needs a wide start; later the seeds carry the search.
    samples = size[0] // 2 if seeds else 2 * size[0]
    if device.kind == "gpu":  # Ansor draws ten or twenty for each that could launch
        samples //= 4
    policy = _policy(found, judge, samples, size, leads.seed)
    sampled = list(policy.sample_initial_population())
    survivors = policy.evolutionary_search(sampled + list(map(read_state, seeds)), size[0])
    taken, best = [parent.score for parent in scored(leads.parents)], []
    for candidate in unmeasured(survivors, "evolution"):
        if not leads.frugal or all(abs(candidate.score - score) > _SAME_SCORE for score in taken):
            best.append(candidate)
            taken.append(candidate.score)
    return Proposal(best, unmeasured(sampled, _EXPLORED))
