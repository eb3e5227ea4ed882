"""Ansor's own search on one task, with TKD's cost model."""

from __future__ import annotations

import json
from functools import lru_cache
from typing import Any, List, Sequence, Tuple

import numpy as np
import tvm
from tvm import auto_scheduler

from tkd_agent.engines.ansor import gpu_limits
from tkd_agent.engines.ansor.graph.tasks import packs
from tkd_agent.engines.ansor.kernels import layout_option
from tkd_agent.engines.ansor.programs import read_state, write_program
from tkd_agent.engines.protocol import Task
from tkd_agent.search.cost_model import CostModel, breeding_odds, chance
from tkd_agent.search.strategy import Effort
from tkd_core.hardware.device import Device
from tkd_core.ir.schedule import Step
from tkd_core.records.program import Program


class _Adapter(auto_scheduler.cost_model.cost_model.PythonBasedModel):
    def __init__(self, cost_model: CostModel) -> None:
        super().__init__()
        self._cost_model = cost_model

    def predict(self, task: Any, states: Any) -> np.ndarray:
        return breeding_odds(self._cost_model([write_program(task, state).steps for state in states]))


@lru_cache(maxsize=256)
def search_task(task: Task, device: Device) -> Any:
    """Returns Ansor's own form of a task."""
    auto_scheduler.workload_registry.register_workload_tensors(task.key, list(tvm.ir.load_json(task.definition)))
    target = tvm.target.Target(device.target)
    on_gpu = device.kind == "gpu"
    return auto_scheduler.SearchTask(
        workload_key=task.key,
        target=target,
        hardware_params=gpu_limits.hardware(device)
        if on_gpu
        else auto_scheduler.HardwareParams(device.cores, target=target),
        layout_rewrite_option=layout_option(packs(task.computation)),
    )


@lru_cache(maxsize=256)
def _heading(task: Task, device: Device) -> Any:
    """Ansor reads back only a heading with all of its own fields."""
    found = search_task(task, device)
    return json.loads(write_program(found, found.compute_dag.get_init_state().state_object).text)[0]


class AnsorEvolution:
    """The Evolution protocol on Ansor's SketchPolicy."""

    def __init__(self, task: Task, device: Device) -> None:
        self.task, self.device, self._task = task, device, search_task(task, device)

    def program(self, steps: Sequence[Step]) -> Program:
        return Program.of(_heading(self.task, self.device), steps)

    def unguided(self, count: int, seed: int) -> List[Program]:
        policy = self._policy(chance, Effort.starting_from([])._replace(samples=count), seed)
        return self._written(policy.sample_initial_population())

    def breed(
        self, cost_model: CostModel, seeds: List[Program], effort: Effort, seed: int
    ) -> Tuple[List[Program], List[Program]]:
        policy = self._policy(cost_model, effort, seed)
        sampled = list(policy.sample_initial_population())
        survivors = policy.evolutionary_search(sampled + list(map(read_state, seeds)), effort.population)
        return self._written(sampled), self._written(survivors)

    def is_valid(self, program: Program) -> bool:
        return gpu_limits.is_valid(self._task.compute_dag, read_state(program), self.device)

    def _written(self, states: Any) -> List[Program]:
        return [write_program(self._task, state) for state in states]

    def _policy(self, cost_model: CostModel, effort: Effort, seed: int) -> Any:
        parameters = {
            "evolutionary_search_population": effort.population,
            "evolutionary_search_num_iters": effort.generations,
            "sample_init_min_population": effort.samples,
        }
        return auto_scheduler.SketchPolicy(self._task, _Adapter(cost_model), parameters, seed=seed + 1, verbose=0)
