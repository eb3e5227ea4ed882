"""The Engine protocol on TVM 0.19's Ansor and Relay."""

from __future__ import annotations

import json
import os
import time
from functools import lru_cache
from typing import Any, Dict, List, Optional

import numpy as np
import tvm
from tvm import auto_scheduler, te
from tvm.contrib import cc, graph_executor

from tkd_agent.engines import Candidate, Kernel, LoadedNetwork, Proposal, Task
from tkd_agent.engines.ansor import describe, graph
from tkd_agent.engines.ansor.cost_model import SHARPNESS, StudentModel, read_state, write_program
from tkd_agent.network import Network
from tkd_agent.predictor import Predictor
from tkd_agent.timing import time_program
from tkd_core.device import Device
from tkd_core.errors import InputError

# Ansor spends 3 ms on each candidate besides scoring it, so these set what a round of search costs.
_POPULATION, _GENERATIONS, _SURVIVORS = 64, 4, 64
_PACK_WEIGHTS = auto_scheduler.LayoutRewriteOption.REWRITE_FOR_PRE_TRANSFORMED


@lru_cache(maxsize=256)
def search_task(task: Task, device: Device) -> Any:
    auto_scheduler.workload_registry.register_workload_tensors(task.key, list(tvm.ir.load_json(task.definition)))
    target = tvm.target.Target(device.target)
    hardware = auto_scheduler.HardwareParams(num_cores=device.cores, target=target)
    return auto_scheduler.SearchTask(
        workload_key=task.key, target=target, hardware_params=hardware, layout_rewrite_option=_PACK_WEIGHTS
    )


@lru_cache(maxsize=1)
def _cost_model(student: Optional[str]) -> Any:
    return StudentModel(Predictor(student)) if student else _ChanceModel()


class _ChanceModel(auto_scheduler.cost_model.cost_model.PythonBasedModel):
    """Unlike Ansor's RandomModel, it does not make the search cut its generations short."""

    def predict(self, task: Any, states: Any) -> np.ndarray:
        return 1 - np.random.random(len(states))


def _policy(task: Any, model: Any, samples: int, seed: int) -> Any:
    np.random.seed(seed)
    parameters = {
        "evolutionary_search_population": _POPULATION,
        "evolutionary_search_num_iters": _GENERATIONS,
        "sample_init_min_population": samples,
    }
    return auto_scheduler.SketchPolicy(task, model, parameters, seed=seed + 1, verbose=0)


def _build(schedule: Any, tensors: List[Any], device: Device, path: str) -> Kernel:
    with tvm.transform.PassContext(config=graph.LOWERING):
        tvm.build(schedule, tensors, target=device.target).save(path + ".o")
    cc.create_shared(path, [path + ".o"], ["-nostdlib"])
    os.unlink(path + ".o")
    return Kernel(path, [(str(tensor.dtype), [int(size) for size in tensor.shape]) for tensor in tensors])


@lru_cache(maxsize=8)
def _buffer(position: int, dtype: str, size: int) -> Any:
    """Kept between a task's programs, which differ only in how they fold the weights."""
    data = np.random.default_rng(position).random(size, np.float32) + 0.5 if "float" in dtype else np.zeros(size)
    return tvm.nd.array(data.astype(dtype))


class AnsorEngine:
    def __init__(self) -> None:
        graph.set_up()

    def name(self) -> str:
        return "ansor"

    def describe_device(self, target: str, threads: int) -> Device:
        return describe.describe_device(describe.choose_target(target, threads), [threads, *[0] * 7])

    def extract_tasks(self, network: Network, device: Device) -> List[Task]:
        found = graph.extract_tasks(graph.tunable_graph(network), device.target)
        return [
            Task(
                key=str(task.workload_key),
                name=min(task.desc.split(",")).replace("vm_mod_fused_", ""),
                weight=weight,
                computation=describe.describe_computation(task.compute_dag),
                definition=tvm.ir.save_json(task.compute_dag.tensors),
            )
            for task, weight in sorted(found, key=lambda pair: pair[0].workload_key)
        ]

    def sample(self, task: Task, device: Device, count: int, seed: int) -> List[str]:
        ansor_task = search_task(task, device)
        states = _policy(ansor_task, _ChanceModel(), count, seed).sample_initial_population()
        return [write_program(ansor_task, state) for state in states][:count]

    def search(self, task: Task, device: Device, student: Optional[str], parents: List[str], seed: int) -> Proposal:
        ansor_task, model = search_task(task, device), _cost_model(student)

        def scored(states: Any) -> List[Candidate]:
            scores = np.log(model.predict(ansor_task, states).clip(1e-36)) / SHARPNESS
            return [Candidate(write_program(ansor_task, state), float(s)) for state, s in zip(states, scores)]

        # A task with no good program yet needs a wide start; later the parents carry the search.
        policy = _policy(ansor_task, model, _POPULATION // 2 if parents else 2 * _POPULATION, seed)
        sampled = list(policy.sample_initial_population())
        survivors = policy.evolutionary_search(sampled + [read_state(parent) for parent in parents], _SURVIVORS)
        return Proposal(sorted(scored(survivors), key=lambda candidate: -candidate.score), scored(sampled))

    def build(self, task: Task, device: Device, program: str, path: str) -> Kernel:
        dag = search_task(task, device).compute_dag
        schedule, tensors = dag.apply_steps_from_state(read_state(program), _PACK_WEIGHTS)
        return _build(schedule, list(tensors), device, path)

    def build_probe(self, device: Device, path: str) -> Kernel:
        if cc.get_cc() is None:
            raise InputError("the agent's machine has no C compiler to link with; install gcc, or set CC")
        source = te.placeholder((64, 64))
        result = te.compute(source.shape, lambda i, j: source[i, j] * source[i, j] + 1)
        schedule = te.create_schedule(result.op)
        schedule[result].parallel(result.op.axis[0])
        schedule[result].vectorize(result.op.axis[1])
        return _build(schedule, [source, result], device, path)

    def time_kernel(self, kernel: Kernel, best: Optional[float]) -> List[float]:
        module = tvm.runtime.load_module(kernel.path)
        arrays = [
            _buffer(position, dtype, int(np.prod(shape)))._create_view(shape)
            for position, (dtype, shape) in enumerate(kernel.arguments)
        ]
        function = module.entry_func
        start = time.perf_counter()
        function(*arrays)
        first_call = time.perf_counter() - start

        def sample(calls: int, samples: int) -> List[float]:
            return list(module.time_evaluator(module.entry_name, tvm.cpu(), calls, samples)(*arrays).results)

        return time_program(first_call, sample, best)

    def compile(self, network: Network, device: Device, programs: Optional[List[str]], path: str) -> int:
        if programs is None:
            graph.compile_untuned(graph.import_network(network), device.target).export_library(path)
            return 0
        winners = graph.Winners({json.loads(program)[0][0]: read_state(program) for program in programs})
        graph.compile_tuned(graph.tunable_graph(network), device.target, winners).export_library(path)
        return len(winners.applied)

    def load(self, path: str) -> LoadedNetwork:
        executor = graph_executor.GraphModule(tvm.runtime.load_module(path)["default"](tvm.cpu()))

        def run(inputs: Dict[str, np.ndarray]) -> List[np.ndarray]:
            for name, value in inputs.items():
                if executor.get_input_index(name) >= 0:  # Relay drops an input that nothing reads
                    executor.set_input(name, value)
            executor.run()
            return [executor.get_output(n).numpy() for n in range(executor.get_num_outputs())]

        return run
