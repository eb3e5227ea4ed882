"""The benchmark networks' GPU kernels, chosen by the shipped student for a TX2's limits, with no device."""

from __future__ import annotations

import hashlib
import subprocess
import sys
from concurrent.futures import Executor, ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import List, Tuple

import msgspec
from tqdm import tqdm

from tkd_agent.engines.protocol import Decision, Extraction, SearchRequest, Task, load_compiler
from tkd_agent.frontend.network import Network
from tkd_agent.graph.artifacts import Artifacts
from tkd_agent.graph.assembly import Built, build_order, list_orders
from tkd_agent.graph.planner import make_plan
from tkd_core.costmodel.bundle import SHIPPED_STUDENTS
from tkd_core.hardware.device import Device
from tkd_core.hardware.known_devices import known_limits
from tkd_core.jobs.specs import Shapes
from tkd_core.records.program import Program
from tkd_core.system.files import write_file

NETWORKS = ["resnet18", "mobilenet-v2", "minilm"]
PROGRAMS = 4  # of each task
# What fits a TX2 fits any later GPU. For OpenCL, the kernels stay the text from which CUDA's are translated.
PORTABLE = Device("tx2", "gpu", "opencl -max_num_threads=256", warp=32, max_threads=1024)
PORTABLE = msgspec.structs.replace(PORTABLE, **known_limits("tx2"))
TX2 = msgspec.structs.replace(PORTABLE, target="cuda -arch=sm_62 -max_num_threads=256")


def builders() -> Executor:
    return ProcessPoolExecutor(mp_context=get_context("spawn"))


def model_file(name: str, folder: Path) -> Tuple[Path, Shapes]:
    """`name` is a benchmark network's, or the path of a model with fixed shapes."""
    if name.endswith(".onnx"):
        return Path(name), {}
    path = folder / f"{name}.onnx"
    if not path.exists():
        subprocess.run([sys.executable, Path(__file__).resolve().parents[1] / "networks.py", name, path], check=True)
    return path, {"": (1, 128)} if name == "minilm" else {}


def best_programs(folder: Path, device: Device, count: int, task: Task) -> List[Program]:
    """The student's first few. They are cached in `folder`, since the search is the slow part."""
    cached = folder / f"{hashlib.sha256(task.key.encode()).hexdigest()[:16]}.{count}.programs.json"
    if not cached.exists():
        found = load_compiler().search(task, device, str(SHIPPED_STUDENTS["gpu"]), SearchRequest(wanted=count))
        write_file(cached, msgspec.json.encode([candidate.program for candidate in found.best]))
    return msgspec.json.decode(cached.read_bytes(), type=List[Program])


def first_picks(
    pool: Executor, network: Network, device: Device, folder: Path, count: int = PROGRAMS
) -> Tuple[Extraction, Decision, List[Built]]:
    """As `--trials 0` would, but a kernel that fails to build is an error. `count` programs of a task are cached."""
    artifacts = Artifacts.beside(network, device)
    extraction = make_plan(network, device, artifacts)
    searches = pool.map(partial(best_programs, folder, device, count), extraction.tasks)
    found = list(tqdm(searches, network.name, len(extraction.tasks), leave=False, disable=None))
    decision = Decision({}, {task.key: some[0] for task, some in zip(extraction.tasks, found) if some})
    (kernels := artifacts.path("kernels")).mkdir(exist_ok=True)
    build = partial(build_order, artifacts, device, folder=str(kernels))
    return extraction, decision, list(pool.map(build, list_orders(artifacts, decision)))
