"""One task's programs: how each becomes a schedule, and MetaSchedule's own search, with TKD's cost model.

A program has the form of Ansor's, with the steps that the student reads. If it is no tiling, it also has its trace.
"""

from __future__ import annotations

import math
import sys
from contextlib import suppress
from functools import cached_property, lru_cache
from types import ModuleType
from typing import Any, List, Optional, Sequence, Tuple

import numpy as np
import tvm
from tvm import s_tir
from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule

from tkd_agent.engines.metaschedule.functions import as_module
from tkd_agent.engines.metaschedule.targets import target_of
from tkd_agent.engines.metaschedule.tiling import apply_tiling
from tkd_agent.engines.metaschedule.traces import as_json, steps_of, workload_of
from tkd_agent.engines.protocol import Task
from tkd_agent.search.cost_model import CostModel, breeding_odds, chance
from tkd_agent.search.spaces.cpu.steps import read_tiling
from tkd_agent.search.spaces.cpu.tilings import Tilings
from tkd_agent.search.strategy import Effort
from tkd_core.hardware.device import Device
from tkd_core.ir.ansor import parse_steps
from tkd_core.ir.schedule import Step
from tkd_core.records.program import Program

_INTRINSICS = "tvm.s_tir.tensor_intrin"
_DEARER = 2  # than Ansor's, a candidate takes so long that populations are this many times smaller
_GPU_TRIES = 8  # for each sample that passes MetaSchedule's own checks


def _rules_for(target: Any) -> str:
    """MetaSchedule's rules for CUDA are its rules for any GPU."""
    return "cuda" if target.kind.name == "opencl" else str(target.kind.name)


def make_context(module: Any, target: Any, **options: Any) -> Any:
    """The context has no rule that needs a tensor intrinsic. Their import takes 40 seconds."""
    kind = _rules_for(target)
    space = meta_schedule.space_generator.PostOrderApply(None, kind, options.pop("postprocs", kind), kind)
    absent = _INTRINSICS not in sys.modules
    sys.modules.setdefault(_INTRINSICS, ModuleType(_INTRINSICS))
    try:
        return meta_schedule.TuneContext(module, target=target, space_generator=space, num_threads=1, **options)
    finally:
        if absent:
            del sys.modules[_INTRINSICS]


@derived_object
class _Adapter(meta_schedule.cost_model.PyCostModel):
    """It keeps each generation's programs."""

    def __init__(self, evolution: MetaScheduleEvolution, cost_model: CostModel) -> None:
        super().__init__()
        self._evolution, self._cost_model = evolution, cost_model
        self.generations: List[List[Program]] = []

    def predict(self, context: Any, candidates: Any) -> np.ndarray:
        read = {n: found for n, each in enumerate(candidates) if (found := self._evolution.read(each.sch))}
        self.generations.append([program for program, _ in read.values()])
        scores = np.full(len(candidates), -np.inf)
        scores[list(read)] = self._cost_model([steps for _, steps in read.values()]) if read else []
        return breeding_odds(scores)


class MetaScheduleEvolution:
    """The Evolution protocol on MetaSchedule's EvolutionarySearch."""

    def __init__(self, task: Task, device: Device) -> None:
        self.task, self.device, self.target = task, device, target_of(device)
        self.module = as_module(tvm.ir.load_json(task.definition))
        self._workload = workload_of(self.module)

    def program(self, steps: Sequence[Step], trace: Any = ()) -> Program:
        return Program.of([self.task.key, self.device.target], steps, trace)

    def read(self, schedule: Any) -> Optional[Tuple[Program, List[Step]]]:
        """Returns a schedule's program and its steps, if they can be written."""
        with suppress(ValueError):
            steps = steps_of(schedule, self._workload)
            parse_steps(steps, self.task.computation)
            return self.program(steps, as_json(schedule.trace, remove_postproc=True)), steps
        return None

    def schedule(self, program: Program) -> Any:
        """Applies the program to the task. It raises an error for one that is not valid."""
        trace, steps = program.trace, program.steps
        if not trace and self.device.kind == "cpu":
            tiling = read_tiling(steps, self.task.computation)
            if tiling is None or self._workload is None:
                raise ValueError("the program is not a tiling of this task")
            names = {position: name for name, position in self._workload.blocks.items()}
            return apply_tiling(self.module, names, Tilings(self.task.computation, self.device), tiling)
        schedule = self._replayed(trace or as_json(self._trace(program), remove_postproc=True))
        schedule.enter_postproc()
        for postprocessor in self._context.space_generator.postprocs:
            if not postprocessor.apply(schedule):
                raise ValueError(f"MetaSchedule's {type(postprocessor).__name__} refuses the program")
        return schedule

    def is_valid(self, program: Program) -> bool:
        try:
            return bool(self.schedule(program))
        except (RuntimeError, ValueError):
            return False

    def unguided(self, count: int, seed: int) -> List[Program]:
        return self.breed(chance, [], Effort(0, 0, _DEARER * count), seed)[0]

    def breed(
        self, cost_model: CostModel, seeds: List[Program], effort: Effort, seed: int
    ) -> Tuple[List[Program], List[Program]]:
        database = meta_schedule.database.MemoryDatabase()
        workload, wanted = database.commit_workload(self.module), max(effort.samples // _DEARER, 1)
        parents = seeds[: effort.population // (2 * _DEARER)]
        for rank, parent in enumerate(parents, 1):
            record = meta_schedule.database.TuningRecord(self._trace(parent), workload, [float(rank)], self.target, [])
            database.commit_tuning_record(record)
        population = max(effort.population // _DEARER, wanted + len(parents))
        strategy = meta_schedule.search_strategy.EvolutionarySearch(
            population_size=population, init_measured_ratio=(len(parents) + 0.5) / population,
            init_min_unmeasured=wanted, max_fail_count=_GPU_TRIES, genetic_num_iters=effort.generations, eps_greedy=0,
        )  # fmt: skip
        # The verifier lowers each candidate, so it is left for the finalists.
        checks = meta_schedule.Postproc.create(_rules_for(self.target))
        quick = [each for each in checks if not isinstance(each, meta_schedule.postproc.VerifyGPUCode)]
        context = make_context(self.module, self.target, search_strategy=strategy, rand_state=seed + 1, postprocs=quick)
        model = _Adapter(self, cost_model)
        context.pre_tuning(population, population, self._sketches, database, model)
        context.generate_measure_candidates()
        first, *later = model.generations or [[]]
        sampled = dict.fromkeys(first[len(parents) :])
        return list(sampled), list(dict.fromkeys(program for each in (sampled, *later) for program in each))

    @cached_property
    def _context(self) -> Any:
        return make_context(self.module, self.target, rand_state=1)

    @cached_property
    def _sketches(self) -> List[Any]:
        return list(self._context.generate_design_space())

    def _replayed(self, trace: Any) -> Any:
        schedule = s_tir.Schedule(self.module, error_render_level="fast")
        s_tir.Trace.apply_json_to_schedule(trace, schedule)
        return schedule

    def _trace(self, program: Program) -> Any:
        """Returns a trace to mutate. A tiling gives its factors to the last sketch, which has the same levels."""
        if program.trace:
            return self._replayed(program.trace).trace
        splits = [step for step in program.steps if step[0] == "SP" and step[3]]
        sketch = self._sketches[-1].trace
        tiles = [each for each in sketch.insts if each.kind.name == "SamplePerfectTile"]
        if [len(each.outputs) for each in tiles] == [len(step[4]) + 1 for step in splits[: len(tiles)]]:
            for instruction, (_, _, _, extent, lengths, _) in zip(tiles, splits):
                factors = [extent // math.prod(lengths), *lengths]
                sketch = sketch.with_decision(instruction, factors, remove_postproc=True)
        return sketch


evolution_of = lru_cache(maxsize=256)(MetaScheduleEvolution)
