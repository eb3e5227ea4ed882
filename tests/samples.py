"""Tiny models, real records and processes that several tests use."""

import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
from onnx import TensorProto, helper, numpy_helper

ROOT = Path(__file__).parent.parent
CPU_RECORDS = ROOT / "data" / "cpu-records.json.gz"


def onnx_model(nodes, inputs, weights=(), domains=()):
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
    opsets = [helper.make_opsetid("", 13), *(helper.make_opsetid(domain, 1) for domain in domains)]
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


def wait_until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.05)


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
