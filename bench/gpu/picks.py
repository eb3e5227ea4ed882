"""The benchmark networks' GPU kernels, as the shipped student and schedule database choose them with no device."""

from __future__ import annotations

import subprocess
import sys
import tempfile
from concurrent.futures import Executor, ProcessPoolExecutor
from functools import lru_cache
from multiprocessing import get_context
from pathlib import Path
from typing import Dict, Iterator, List, NamedTuple, Optional, Tuple

from msgspec.structs import replace

from tkd_agent.engines.protocol import ENTRY, Extraction, SearchRequest, Task, load_compiler
from tkd_agent.graph.executable import Code
from tkd_agent.graph.plan import Call, Plan
from tkd_agent.search.database import SHIPPED_SCHEDULES, ScheduleDatabase
from tkd_agent.search.roofline import LAUNCH_SECONDS, Peak
from tkd_agent.search.task_scheduler import TaskScheduler
from tkd_agent.search.task_state import TaskState
from tkd_core.costmodel.bundle import SHIPPED_STUDENTS
from tkd_core.hardware.device import Device
from tkd_core.hardware.known_devices import known_limits
from tkd_core.jobs.specs import Shapes
from tkd_core.records.logs import read_logs
from tkd_core.records.program import Program

NETWORKS = ["resnet18", "mobilenet-v2", "mobilenet-v3", "minilm"]

# A job measures a device's peak. These stand in for it: about a TX2's, for each multiprocessor.
_OPERATIONS, _BYTES = 300e9, 18e9


def portable(name: str) -> Device:
    """With a known GPU's limits. Its target is OpenCL, so kernels stay the text from which CUDA's are translated."""
    return replace(Device(name, "gpu", "opencl -max_num_threads=256", warp=32, max_threads=1024), **known_limits(name))


PORTABLE = portable("tx2")  # what fits a TX2 fits any later GPU
TX2 = replace(PORTABLE, target="cuda -arch=sm_62 -max_num_threads=256")


def builders() -> Executor:
    return ProcessPoolExecutor(mp_context=get_context("spawn"))


def model_file(name: str, folder: Path) -> Tuple[Path, Shapes]:
    """`name` is a benchmark network's, or the path of a model with fixed shapes."""
    if name.endswith(".onnx"):
        return Path(name), {}
    path = folder / f"{name}.onnx"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        subprocess.run([sys.executable, Path(__file__).resolve().parents[1] / "networks.py", name, path], check=True)
    return path, {"": (1, 128)} if name == "minilm" else {}


@lru_cache(maxsize=2)
def _database(device: Device) -> ScheduleDatabase:
    return ScheduleDatabase(device, shipped=read_logs([SHIPPED_SCHEDULES["gpu"]]).records)


def request_for(task: Task, device: Device, count: int, parents: Optional[List[Program]] = None) -> SearchRequest:
    """Returns what a job asks for in a task's first round, or with `parents`, in a later one."""
    return SearchRequest(parents or [], parents or [], _database(device).sources(task), descend=True, wanted=count)


def best_programs(device: Device, count: int, task: Task) -> List[Program]:
    """Returns the first programs that a job would measure, if it measured so many in its first round."""
    found = load_compiler().search(task, device, str(SHIPPED_STUDENTS["gpu"]), request_for(task, device, count))
    return [candidate.program for candidate in found.best[:count]]


def first_algorithms(extraction: Extraction, device: Device) -> Dict[str, str]:
    """Returns each layer group's algorithm, as `--trials 0` estimates it."""
    rates = (device.multiprocessors * rate for rate in (_OPERATIONS, _BYTES, _BYTES))
    states = {task.key: TaskState(task) for task in extraction.tasks}
    scheduler = TaskScheduler(extraction, states, Peak._make([*rates, LAUNCH_SECONDS["gpu"]]), lambda _: None)
    return {group: scheduler.finalists(group)[0].name for group in extraction.groups}


def distinct_calls(plan: Plan) -> List[Call]:
    """Returns one call of each kernel that any algorithm of a plan has."""
    calls = (call for layer in plan.layers for some in layer.algorithms.values() for call in some)
    return list({(call.function, call.task): call for call in calls if call.function not in plan.reshapes}.values())


class Candidate(NamedTuple):
    """One kernel for a function, as text."""

    program: Optional[Program]
    text: str
    code: Code
    positions: Optional[List[int]]  # of its inputs among the function's, if they are in another order


def candidates(device: Device, count: int, function: str, task: Optional[Task]) -> Iterator[Candidate]:
    """Yields a function's fixed kernel, or those of its task's first programs."""
    tuned = [(task, program) for program in best_programs(device, count, task)] if task else []
    with tempfile.TemporaryDirectory() as folder:
        for each in tuned or [None]:  # type: ignore[list-item]
            lowered = load_compiler().lower(function, each, device, ENTRY, f"{folder}/kernel")
            yield Candidate(each[1] if each else None, Path(lowered.code.path).read_text(), *lowered[:2])
