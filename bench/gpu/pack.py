"""Packs the GPU check: a folder that tests TKD's kernels on a machine with Python, NumPy, a C compiler and no TVM.

It holds check.py, the runtime's sources, whole networks and sampled kernels as text, and their right answers.
"""

from __future__ import annotations

import argparse
import hashlib
import json
import shutil
import sys
import tempfile
from concurrent.futures import Executor
from functools import partial
from pathlib import Path
from typing import Any, Dict, List, Optional

import msgspec
import numpy as np
import onnx
from msgspec.structs import replace
from onnx import numpy_helper

import tkd_agent
import tkd_core
from answers import digest, seeded
from picks import NETWORKS, PORTABLE, PROGRAMS, best_programs, builders, first_picks, model_file
from tkd_agent.engines.protocol import ENTRY, Task, load_compiler
from tkd_agent.frontend.network import Network
from tkd_agent.graph.artifacts import Artifacts
from tkd_agent.graph.assembly import tuned_executable
from tkd_agent.graph.emit import write_trial
from tkd_agent.graph.executable import Argument, Code, Executable
from tkd_agent.graph.plan import Call
from tkd_agent.jobs.preparing import store_networks
from tkd_agent.runtime.binding import Library
from tkd_agent.verify.compare import reference_of
from tkd_agent.verify.tolerance import SINGLE
from tkd_core.system.sessions import write_simplified

MOST_BYTES = 60_000_000
_CARRIED = {
    tkd_agent: [
        "bands",
        "frontend/weights.py",
        "graph/emit",
        "graph/executable.py",
        "graph/memory.py",
        "runtime",
        "verify/tolerance.py",
    ],
    tkd_core: ["errors.py", "jobs/native.py", "system/limits.py"],
}


def coarsened(model: Path) -> bytes:
    """With 15 values in each large weight, so that the networks fit the folder. The answers are for these weights."""
    parsed = onnx.load(str(model))
    if any(node.op_type == "BatchNormalization" for node in parsed.graph.node):  # or TVM would fold in new values
        with tempfile.NamedTemporaryFile(suffix=".onnx") as folded:
            write_simplified(parsed.SerializeToString(), folded.name)
            parsed = onnx.load(folded.name)
    for weight in parsed.graph.initializer:
        values = numpy_helper.to_array(weight)
        if values.dtype == np.float32 and values.size > 1024 and (step := np.float32(values.std() / 2)):
            weight.CopyFrom(numpy_helper.from_array(np.clip(np.round(values / step), -7, 7) * step + 0, weight.name))
    return bytes(parsed.SerializeToString())


def _whole(executable: Executable, tensor: int) -> np.ndarray:
    return executable.weight(tensor).reshape(executable.tensors[tensor].shape)


class Packer:
    def __init__(self, out: Path, work: Path, pool: Executor, programs: int) -> None:
        self._out, self._work, self._pool, self._programs = out, work, pool, programs
        self.arrays: Dict[str, np.ndarray] = {}
        self.networks: List[Dict[str, Any]] = []
        self.tasks: Dict[str, Dict[str, Any]] = {}

    def _store(self, array: np.ndarray) -> str:
        name = hashlib.sha256(repr((array.dtype, array.shape)).encode() + array.tobytes()).hexdigest()[:16]
        self.arrays[name] = array
        return name

    def _store_weight(self, weight: np.ndarray) -> List[str]:
        """As its distinct values and their places, which both precisions share; or whole."""
        values, places = np.unique(weight, return_inverse=True)
        if len(values) > 256:
            return [self._store(weight)]
        return [self._store(values), self._store(places.astype(np.uint8).reshape(weight.shape))]

    def _carry(self, code: Optional[Code]) -> Optional[Code]:
        if code is None:
            return None
        text = Path(code.path).read_bytes()
        name = f"kernels/{hashlib.sha256(text).hexdigest()[:16]}.cl"
        (self._out / name).write_bytes(text)
        return code._replace(path=name)

    def add_network(self, network: Network) -> None:
        extraction, decision, kernels = first_picks(self._pool, network, PORTABLE, self._work, self._programs)
        executable = tuned_executable(network, Artifacts.beside(network, PORTABLE), decision, kernels)
        used = {tensor for step in executable.steps for tensor in step.inputs} | {t for _, t in executable.outputs}
        reference = reference_of(network, 0)
        inputs, outputs = reference.inputs[0], reference.expected[0]
        self.networks.append({
            "name": network.name,
            "dtype": network.dtype or "float32",
            "tensors": executable.tensors,
            "inputs": executable.inputs,
            "outputs": executable.outputs,
            "steps": [(self._carry(step.code), step.inputs, step.outputs) for step in executable.steps],
            "weights": {t: self._store_weight(_whole(executable, t)) for t in used if executable.tensors[t].constant},
            "given": {name: self._store(array) for name, array in inputs.items()},
            "expected": [[self._store(each.values), self._store(each.allowed.astype("f4"))] for each in outputs],
        })  # fmt: skip
        if network.dtype is None:
            self._add_tasks(network, [task for task in extraction.tasks if task.key not in self.tasks])

    def _add_tasks(self, network: Network, tasks: List[Task]) -> None:
        plan = Artifacts.beside(network, PORTABLE).read_plan()
        calls = [next(call for call in plan.direct_calls() if call.task == task.key) for task in tasks]
        functions = [plan.functions[call.function] for call in calls]
        tensors = [[plan.tensors[tensor] for tensor in call.inputs + call.outputs] for call in calls]
        sampled = self._pool.map(partial(_sample, self._work, self._programs), tasks, calls, functions, tensors)
        for task, (answer, programs) in zip(tasks, sampled):
            self.tasks[task.key] = {
                "key": task.key,
                "name": task.name,
                "computation": msgspec.to_builtins(task.computation),
                "operations": task.operations,
                "tolerance": SINGLE.share,
                "expected": self._store(answer),
                "programs": [{**each, "code": self._carry(each["code"])} for each in programs],
            }


def _sample(work: Path, count: int, task: Task, call: Call, function: str, tensors: List[Argument]) -> Any:
    """The digest of the task's last result on this CPU, and its programs: the student's best, then unguided ones."""
    compiler, stem = load_compiler(), str(work / hashlib.sha256(task.key.encode()).hexdigest()[:16])
    cpu = compiler.describe_device("cpu", 1)
    reference = compiler.lower(function, None, cpu, ENTRY, stem).code
    write_trial(reference, tensors, compiler.platform(cpu), Path(f"{stem}.so"), results=1)
    given = seeded(tensors, range(len(tensors)))
    (result,) = Library(Path(f"{stem}.so"))({str(number): array for number, array in enumerate(given)})
    programs = []
    best = best_programs(work, PORTABLE, count, task)
    for number, program in enumerate(dict.fromkeys(best + compiler.sample(task, PORTABLE, count // 2, 0))):
        lowered = compiler.lower(function, (task, program), PORTABLE, ENTRY, f"{stem}.{number}")
        inputs = len(call.inputs)
        positions = [*(range(inputs) if lowered.positions is None else lowered.positions), *range(inputs, len(tensors))]
        arguments = [tensors[position] for position in positions]
        programs.append({"program": program.text, "code": lowered.code, "arguments": arguments, "positions": positions})
    return digest(result), programs


def _copy_sources(out: Path) -> None:
    for name in ("check.py", "answers.py"):
        shutil.copy(Path(__file__).with_name(name), out)
    for package, parts in _CARRIED.items():
        for part in parts:
            source, copy = Path(package.__path__[0], part), out / package.__name__ / part
            copy.parent.mkdir(parents=True, exist_ok=True)
            if source.is_dir():
                shutil.copytree(source, copy, ignore=shutil.ignore_patterns("__pycache__"))
            else:
                shutil.copy(source, copy)
                shutil.copy(source.with_name("__init__.py"), copy.parent)
        shutil.copy(str(package.__file__), out / package.__name__)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--networks", nargs="+", default=NETWORKS, help="names, or ONNX files")
    parser.add_argument("--programs", type=int, default=PROGRAMS, help="the best of a task; half as many are drawn")
    parser.add_argument("--out", type=Path, default=Path("build/gpu-check"), help="an earlier pack there is replaced")
    parser.add_argument("--work", type=Path, default=Path("build/gpu"), help="delete it to search again")
    given = parser.parse_args()
    if (given.out / "check.py").exists():
        shutil.rmtree(given.out)
    (given.out / "kernels").mkdir(parents=True)
    _copy_sources(given.out)
    (work := given.work.resolve() / load_compiler().name()).mkdir(parents=True, exist_ok=True)
    with builders() as pool:
        packer = Packer(given.out, work, pool, given.programs)
        for name in given.networks:
            model, shapes = model_file(name, work)
            (network,) = store_networks([model.stem], [coarsened(model)], shapes, work)
            for dtype in (None, "float16"):
                print(f"packing {network.name} in {dtype or 'float32'}", file=sys.stderr)
                packer.add_network(replace(network, dtype=dtype))
    np.savez_compressed(given.out / "arrays.npz", **packer.arrays)  # type: ignore[arg-type]
    (given.out / "pack.json").write_text(json.dumps({"networks": packer.networks, "tasks": [*packer.tasks.values()]}))
    size = sum(path.stat().st_size for path in given.out.rglob("*"))
    kernels = sum(len(task["programs"]) for task in packer.tasks.values())
    print(f"{given.out} has {len(packer.networks)} networks and {kernels} sampled kernels, in {size / 1e6:.1f} MB")
    if size > MOST_BYTES:
        sys.exit(f"that is over {MOST_BYTES / 1e6:.0f} MB; give fewer --networks")
    print(f"copy it to a machine with a GPU, and run: python3 {given.out.name}/check.py")


if __name__ == "__main__":
    main()
