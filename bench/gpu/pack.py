"""Packs the GPU check: a folder that tests TKD's kernels on a machine with Python, NumPy, a C compiler and no TVM.

It holds the scripts of `carried`, the runtime's sources, the networks' plans with their right answers, each task's
first candidates as text, and the networks for other runtimes.
"""

from __future__ import annotations

import argparse
import hashlib
import json
import lzma
import math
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
from onnx import helper, numpy_helper
from onnxruntime.transformers.float16 import convert_float_to_float16
from tqdm import tqdm

import tkd_agent
import tkd_core
from picks import NETWORKS, builders, candidates, distinct_calls, first_algorithms, model_file, portable
from tkd_agent.engines.protocol import Task, load_compiler
from tkd_agent.frontend.network import Network
from tkd_agent.graph.artifacts import Artifacts
from tkd_agent.graph.plan import Call, Plan
from tkd_agent.graph.planner import make_plan
from tkd_agent.jobs.preparing import store_networks
from tkd_agent.verify.compare import reference_of
from tkd_core.hardware.device import Device
from tkd_core.hardware.known_devices import known_limits
from tkd_core.system.sessions import write_simplified

_LARGE = 1024  # elements of a weight
MOST_BYTES = 60_000_000
_CARRIED = {
    tkd_agent: [
        "bands",
        "frontend/weights.py",
        "graph/emit",
        "graph/executable.py",
        "graph/memory.py",
        "graph/weights.py",
        "graph/winograd.py",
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
        if values.dtype == np.float32 and values.size > _LARGE and (step := np.float32(values.std() / 2)):
            weight.CopyFrom(numpy_helper.from_array(np.clip(np.round(values / step), -7, 7) * step + 0, weight.name))
    return bytes(parsed.SerializeToString())


def hollowed(content: bytes, network: Network) -> onnx.ModelProto:
    """Returns a model for other runtimes, with fixed shapes. The check writes random weights beside it."""
    model = onnx.load_from_string(content)
    for given in model.graph.input:
        for dimension, size in zip(given.type.tensor_type.shape.dim, network.inputs.get(given.name, ("", ()))[1]):
            dimension.dim_value = size
    model = convert_float_to_float16(model, keep_io_types=True) if network.dtype else model
    for weight in model.graph.initializer:
        values = numpy_helper.to_array(weight)
        if values.dtype == (network.dtype or "float32") and values.size > _LARGE:
            weight.CopyFrom(numpy_helper.from_array(values, weight.name))
            onnx.external_data_helper.set_external_data(weight, "weights.bin", 0, values.nbytes)
            weight.ClearField("raw_data")
    return model


def _name_of(call: Call) -> str:
    return hashlib.sha256(f"{call.function} {call.task}".encode()).hexdigest()[:16]


def write_candidates(out: Path, device: Device, count: int, call: Call, function: str, task: Optional[Task]) -> int:
    """They differ little, so together they compress well. It returns how many there are."""
    inputs, stored = len(call.inputs), []
    for program, text, code, positions in candidates(device, count, function, task):
        order = [*(range(inputs) if positions is None else positions), *range(inputs, inputs + len(call.outputs))]
        fields = {name: getattr(code, name) for name in ("launches", "temporaries", "is_pointwise")}
        stored.append({"program": program and program.text, "text": text, "positions": order, **fields})
    (out / "kernels" / f"{_name_of(call)}.json.xz").write_bytes(lzma.compress(json.dumps(stored).encode(), preset=2))
    return len(stored)


class Packer:
    def __init__(self, out: Path, pool: Executor, device: Device, programs: int) -> None:
        self._out, self._pool, self._device, self._programs = out, pool, device, programs
        self.arrays: Dict[str, np.ndarray] = {}
        self.networks: List[Dict[str, Any]] = []
        self.kernels: Dict[str, Dict[str, Any]] = {}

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

    def add_network(self, network: Network, content: bytes) -> None:
        artifacts, dtype = Artifacts.beside(network, self._device), network.dtype or "float32"
        extraction, plan = make_plan(network, self._device, artifacts), artifacts.read_plan()
        self._add_kernels(plan, f"{network.name} in {dtype}")
        model, reference = hollowed(content, network), reference_of(network, 0)
        (self._out / "models" / f"{network.name}.{dtype}.onnx").write_bytes(model.SerializeToString())
        ends = network.executable(plan.tensors, plan.inputs, plan.outputs, [], artifacts.read_weight)

        def stored(call: Call) -> Any:
            return None if call.function in plan.reshapes else _name_of(call), call.inputs, call.outputs

        self.networks.append({
            "name": network.name,
            "dtype": dtype,
            "tensors": ends.tensors,
            "inputs": ends.inputs,
            "outputs": ends.outputs,
            "layers": [
                {"group": layer.group, "algorithms": {a: list(map(stored, c)) for a, c in layer.algorithms.items()}}
                for layer in plan.layers
            ],
            "first": first_algorithms(extraction, self._device),
            "weights": {tensor: self._store_weight(artifacts.read_weight(tensor)) for tensor in plan.stored},
            "transformed": plan.transformed,
            "given": {name: self._store(array) for name, array in reference.inputs[0].items()},
            "expected": [[self._store(e.values), self._store(e.allowed.astype("f4"))] for e in reference.expected[0]],
            **_for_pytorch(onnx.load_from_string(content).graph),
        })  # fmt: skip

    def _add_kernels(self, plan: Plan, title: str) -> None:
        calls = [call for call in distinct_calls(plan) if _name_of(call) not in self.kernels]
        tasks = [plan.tasks.get(call.task or "") for call in calls]
        write = partial(write_candidates, self._out, self._device, self._programs)
        counts = self._pool.map(write, calls, [plan.functions[call.function] for call in calls], tasks)
        for call, task, count in zip(calls, tasks, tqdm(counts, title, len(calls), leave=False, disable=None)):
            result = plan.tensors[call.outputs[0]]
            self.kernels[_name_of(call)] = {
                "name": f"{plan.names[call.function]}, {result.dtype} {list(result.shape)}",
                "arguments": [plan.tensors[tensor] for tensor in call.inputs + call.outputs],
                "candidates": count,
                "operations": task.operations if task else 0,
                "task": task and {"task": task.key, "computation": msgspec.to_builtins(task.computation)},
            }


def _for_pytorch(graph: Any) -> Dict[str, Any]:
    def numbers(node: Any) -> Dict[str, Any]:
        return {
            each.name: helper.get_attribute_value(each) for each in node.attribute if each.type in (each.INT, each.INTS)
        }

    shapes = {weight.name: list(weight.dims) for weight in graph.initializer}
    return {
        "nodes": [(node.op_type, list(node.input), node.output[0], numbers(node)) for node in graph.node],
        "shapes": shapes,
        "largest_weight": max(map(math.prod, shapes.values()), default=1),
    }


def _copy_sources(out: Path) -> None:
    for script in Path(__file__).with_name("carried").glob("*.py"):
        shutil.copy(script, out)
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
    parser.add_argument("--device", default="tx2", help="a known GPU, whose limits and size the candidates suit")
    parser.add_argument("--programs", type=int, nargs="+", default=[16, 64], help="of a task, for each column")
    parser.add_argument("--out", type=Path, default=Path("build/gpu-check"), help="an earlier pack there is replaced")
    parser.add_argument("--work", type=Path, default=Path("build/gpu"))
    given = parser.parse_args()
    if not known_limits(given.device):
        parser.error(f"{given.device!r} is not a known device; give one such as tx2, orin or h100, or set TKD_DEVICES")
    if (given.out / "check.py").exists():
        shutil.rmtree(given.out)
    for folder in ("kernels", "models"):
        (given.out / folder).mkdir(parents=True)
    _copy_sources(given.out)
    (work := given.work.resolve() / load_compiler().name()).mkdir(parents=True, exist_ok=True)
    with builders() as pool:
        packer = Packer(given.out, pool, portable(given.device), max(given.programs))
        for name in given.networks:
            model, shapes = model_file(name, work.parent)
            (network,) = store_networks([model.stem], [content := coarsened(model)], shapes, work)
            for dtype in (None, "float16"):
                print(f"packing {network.name} in {dtype or 'float32'}", file=sys.stderr)
                packer.add_network(replace(network, dtype=dtype), content)
    np.savez_compressed(given.out / "arrays.npz", **packer.arrays)  # type: ignore[arg-type]
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sorted((given.out / "kernels").iterdir())))
    pack = {"digest": digest.hexdigest()[:12], "device": given.device, "counts": sorted({1, *given.programs})}
    networks = sorted(packer.networks, key=lambda network: network["dtype"], reverse=True)
    (given.out / "pack.json").write_text(json.dumps({**pack, "networks": networks, "kernels": packer.kernels}))
    size = sum(path.stat().st_size for path in given.out.rglob("*"))
    kernels = sum(kernel["candidates"] for kernel in packer.kernels.values())
    print(f"{given.out} has {len(packer.networks)} networks and {kernels} kernels, in {size / 1e6:.1f} MB")
    if size > MOST_BYTES:
        sys.exit(f"that is over {MOST_BYTES / 1e6:.0f} MB; give fewer --networks")
    print(f"copy it to a machine with a GPU, and run: python3 {given.out.name}/check.py")


if __name__ == "__main__":
    main()
