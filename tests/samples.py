"""Tiny models, real records and processes that several tests use."""

import json
import math
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
from onnx import TensorProto, helper, numpy_helper

from tkd_agent.engines.installed import installed_engine, tvm_version
from tkd_core.ir.computation import Operation, Read
from tkd_core.records.program import Program
from waiting import wait_until as wait_until

ROOT = Path(__file__).parent.parent
ENGINE = installed_engine() if tvm_version() else None  # none in `make test-board`
CPU_RECORDS = ROOT / "data" / "cpu-records.json.gz"
RELEASED = ROOT / "tests" / "released" / "441f27f"


def onnx_model(nodes, inputs, weights=(), domains=(), opset=13):
    """`inputs` and `weights` map names to shapes. The last node's output is the model's."""
    rng = np.random.default_rng(0)
    graph = helper.make_graph(
        nodes,
        "sample",
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name, shape in inputs.items()],
        [helper.make_tensor_value_info(nodes[-1].output[0], TensorProto.FLOAT, None)],
        [
            numpy_helper.from_array(rng.normal(0, 0.2, shape).astype("f4"), name)
            for name, shape in dict(weights).items()
        ],
    )
    opsets = [helper.make_opsetid("", opset), *(helper.make_opsetid(domain, 1) for domain in domains)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=7).SerializeToString()


def tiny_network(batch=1):
    """A convolution, and the batch-1 dense layer that stock Ansor cannot build."""
    nodes = [
        helper.make_node("Conv", ["x", "filters"], ["a"], pads=[1] * 4),
        helper.make_node("Relu", ["a"], ["b"]),
        helper.make_node("Flatten", ["b"], ["c"]),
        helper.make_node("Gemm", ["c", "matrix", "bias"], ["y"], transB=1),
    ]
    weights = {"filters": (16, 8, 3, 3), "matrix": (24, 16 * 12 * 12), "bias": (24,)}
    return onnx_model(nodes, {"x": (batch, 8, 12, 12)}, weights)


def product(rows, columns, inner):
    """The description of a matrix product with packed weights."""
    data = Read(0, (rows, inner), (((0, 1.0),), ((2, 1.0),)))
    weights = Read(1, (inner, columns), (((2, 1.0),), ((1, 1.0),)), packed=True)
    return Operation(data.shape), Operation(weights.shape), Operation((rows, columns), (inner,), (data, weights), 2)


def planned(network, device):
    """Plans it in this process, and returns where the plan lies and what it leaves to decide."""
    from tkd_agent.graph.artifacts import Artifacts
    from tkd_agent.graph.planner import make_plan

    artifacts = Artifacts.beside(network, device)
    return artifacts, make_plan(network, device, artifacts)


def broken(program):
    """Neither engine can build this one."""
    return Program(re.sub(r'\["SP", ?', '["SP",9', program.text, count=1).replace('"Split"', '"Torn"'))


def start(package, *arguments, **options):
    command = [sys.executable, "-m", package, *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)


def run(package, *arguments, **options):
    process = start(package, *arguments, **options)
    try:
        out, err = process.communicate(timeout=400)
    finally:
        process.kill()
    return subprocess.CompletedProcess(process.args, process.returncode, out, err)


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def gpu_logs(name):
    """A folder or file of the public GPU records."""
    folder = os.environ.get("TKD_GPU_RECORDS")
    if not folder:
        pytest.skip("set TKD_GPU_RECORDS to the folder of GPU logs that docs/shipped-models.md describes")
    return Path(folder, name)


def sample_gpu_programs(workload, *arguments, count=24):
    """From Ansor's own GPU sketches, with the description that the engine gives. Sampling needs no GPU."""
    from tvm import auto_scheduler

    from tkd_agent.engines.ansor.describe import describe_computation
    from tkd_agent.engines.ansor.programs import write_program

    auto_scheduler.register_workload(workload, override=True)
    hardware = auto_scheduler.HardwareParams(-1, 16, 64, 48 << 10, 2**31 - 1, 1024, 8, 32)
    task = auto_scheduler.SearchTask(workload, arguments, target="cuda -arch=sm_62", hardware_params=hardware)
    sizes = {"sample_init_min_population": count, "evolutionary_search_population": 64}
    policy = auto_scheduler.SketchPolicy(task, params=sizes, seed=1, verbose=0)
    programs = [write_program(task, state) for state in policy.sample_initial_population()][:count]
    return task, programs, describe_computation(task.compute_dag)


def convolution(layout, size, inputs, outputs, window, stride):
    from tvm import te, topi

    if layout == "NCHW":
        image, filters = te.placeholder((2, inputs, size, size)), te.placeholder((outputs, inputs, window, window))
        return [image, filters, topi.nn.conv2d_nchw(image, filters, stride, window // 2, 1)]
    image, filters = te.placeholder((2, size, size, inputs)), te.placeholder((window, window, inputs, outputs))
    return [image, filters, topi.nn.relu(topi.nn.conv2d_nhwc(image, filters, stride, window // 2, 1))]


def retiled(program, extents, rng):
    """A program of another task of the same kind, with random tiles. Ansor takes a quarter of a second over each."""
    task, (_, steps) = parsed = json.loads(program.text)
    task[0] = f"convolution {extents}"
    for step, extent in zip([step for step in steps if step[0] == "SP" and len(step[4]) > 1], extents):
        step[3], factors = extent, [1] * (len(step[4]) + 1)
        for prime in (2, 3):
            while extent % prime == 0:
                extent //= prime
                factors[rng.choice([2, rng.randrange(len(factors))])] *= prime
        step[4] = factors[1:]
    steps[-1][3] = f"auto_unroll_max_step${rng.choice([0, 16, 64, 512])}"
    return Program(json.dumps(parsed))


def log_line(program, cost, error=0):
    return f'{{"i": {program.text}, "r": [[{cost}], {error}, 1, 0], "v": "v0.6"}}\n'


def made_up_cost(program, best_threads):
    """A device that likes one size of block and deep unrolling, for a model to find out."""
    from tkd_core.ir.ansor import parse_steps

    (kernel,) = parse_steps(program.steps).kernels
    return (1 + math.log2(kernel.threads / best_threads) ** 2) * (1 + 64 / (64 + kernel.unroll_limit))
