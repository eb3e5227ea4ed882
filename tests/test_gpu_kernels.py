"""The kernels that TKD writes for a GPU, at odd sizes: on OpenCL, under Oclgrind, and on an EMULATION of CUDA."""

import os
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from msgspec.structs import replace
from onnx import TensorProto, helper, load_model_from_string, numpy_helper

from assembling import Compiled
from gpus import build_emulator, oclgrind_environment, require_opencl
from quantised import OPERATORS, UNSIGNED, classifier, convolution, dynamic, perceptron, static
from samples import onnx_model
from tkd_agent.engines.protocol import Compiler, Decision, SearchRequest
from tkd_agent.graph.artifacts import Artifacts
from tkd_agent.jobs.compiling import NetworkCompiler
from tkd_agent.jobs.preparing import extract, store_networks
from tkd_agent.measure.pool import WorkerPool
from tkd_agent.search.spaces import space_of
from tkd_agent.verify.compare import compare, is_correct
from tkd_core.records.program import Program

pytestmark = pytest.mark.engine
node = helper.make_node
SEEDS = range(int(os.environ.get("TKD_TEST_SEEDS", "1")))  # more of them try more tilings
RUN = """
import sys, numpy, pathlib
from tkd_agent.runtime.binding import Library
for path in sys.argv[1:]:
    library = Library(pathlib.Path(path))
    library({each.name: numpy.ones(each.shape, each.dtype) for each in library.inputs})
"""


def model(nodes, inputs, weights=(), outputs=(), **constants):
    parsed = load_model_from_string(onnx_model(nodes, inputs, weights, opset=17))
    parsed.graph.initializer.extend(numpy_helper.from_array(np.array(v), name) for name, v in constants.items())
    parsed.graph.output.extend(helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs)
    return parsed.SerializeToString()


def convolutions():
    nodes = [
        node("Conv", ["x", "first", "bias"], ["a"], pads=[0, 2, 1, 1]),
        node("Relu", ["a"], ["b"]),
        node("Conv", ["b", "second"], ["c"], pads=[1] * 4),
        node("Add", ["c", "b"], ["y"]),
    ]
    return model(nodes, {"x": (2, 8, 8, 9)}, {"first": (10, 8, 3, 3), "bias": (10,), "second": (10, 10, 3, 3)})


def strided_and_depthwise():
    nodes = [
        node("Conv", ["x", "first"], ["a"], pads=[2, 1, 2, 2], strides=[2, 1], dilations=[1, 2]),
        node("Conv", ["a", "each", "bias"], ["b"], pads=[1] * 4, strides=[2, 2], group=12),
        node("Sigmoid", ["b"], ["c"]),
        node("Conv", ["c", "last"], ["y"], strides=[2, 2]),
    ]
    weights = {"first": (12, 3, 5, 3), "each": (12, 1, 3, 3), "bias": (12,), "last": (16, 12, 1, 1)}
    return model(nodes, {"x": (1, 3, 21, 13)}, weights)


def products():
    """The last one is long enough for sums in half precision to be widened on the way."""
    nodes = [
        node("MatMul", ["x", "other"], ["a"]),
        node("Flatten", ["a"], ["b"], axis=0),
        node("Gemm", ["b", "matrix", "bias"], ["c"], transB=1),
        node("Tanh", ["c"], ["y"]),
    ]
    return model(nodes, {"x": (2, 19, 64), "other": (2, 64, 15)}, {"matrix": (22, 570), "bias": (22,)}, ["a"])


def rows():
    nodes = [
        node("Add", ["x", "bias"], ["a"]),
        node("LayerNormalization", ["a", "scale", "bias"], ["b"]),
        node("Transpose", ["b"], ["c"], perm=[0, 2, 1]),
        node("Softmax", ["c"], ["d"]),
        node("ReduceMax", ["x"], ["e"], axes=[1, 2]),
        node("Softmax", ["long"], ["f"]),
        node("Gather", ["b", "picked"], ["g"], axis=1),
        node("Erf", ["g"], ["y"]),
    ]
    shapes = {"x": (3, 13, 76), "long": (1, 1001)}
    return model(nodes, shapes, {"scale": (76,), "bias": (76,)}, ["d", "e", "f"], picked=[5, -1, 0])


def images():
    nodes = [
        node("Conv", ["x", "filters"], ["a"]),
        node("MaxPool", ["a"], ["b"], kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4),
        node("AveragePool", ["a"], ["c"], kernel_shape=[3, 2], strides=[2, 2], pads=[1, 0, 1, 1]),
        node("Concat", ["b", "c"], ["d"], axis=1),
        node("Resize", ["d", "", "scales"], ["e"], mode="linear"),
        node("GlobalAveragePool", ["a"], ["f"]),
        node("Mul", ["a", "f"], ["g"]),
        node("Pad", ["g", "pads"], ["y"], mode="reflect"),
    ]
    constants = {"scales": np.float32([1, 1, 2, 2]), "pads": [0, 0, 1, 2, 0, 0, 2, 1]}
    return model(nodes, {"x": (1, 5, 15, 17)}, {"filters": (12, 5, 1, 1)}, ["e"], **constants)


# With the algorithms that each must be offered, and the most launches that its direct form may take.
CASES = {
    convolutions: ({"direct", "winograd-2", "winograd-4", "padded", "split"}, 4),
    strided_and_depthwise: ({"direct"}, 5),
    products: ({"direct", "padded", "split"}, 2),
    rows: (set(), 6),
    images: ({"direct"}, 13),
}


def libraries(workers, case, dtype=None):
    """Compiles the model once for each algorithm, with random tilings, and checks each against ONNX Runtime."""
    (network,) = store_networks([case.__name__], [case()], {}, workers.folder)
    network, device, paths = replace(network, dtype=dtype), workers.device, []
    artifacts = Artifacts.beside(network, device)
    extraction = workers.build(lambda builder: extract(builder, network, device, artifacts))
    compiler = NetworkCompiler(workers, network, artifacts, pytest.fail)
    names, most_launches = CASES[case]
    names = names - {"winograd-4"} if dtype else names
    assert {each.name for group in extraction.groups.values() for each in group} == names
    assert all(task.tiled for task in extraction.tasks)
    plan = artifacts.read_plan()
    assert dtype or sum(call.function not in plan.reshapes for call in plan.direct_calls()) <= most_launches

    for seed in SEEDS:
        rng = np.random.default_rng(seed)
        for number, name in enumerate(sorted(names) or ["direct"]):
            programs = {}
            for task in extraction.tasks:
                space = space_of(task.computation, device, True)
                tiling = space.draw(rng)._replace(staged=(seed + number + len(programs)) % 3 > 0)
                programs[task.key] = Program.of([task.key, device.target], space.write(tiling))
            offered = {group: name for group, some in extraction.groups.items() if name in [each.name for each in some]}
            paths.append(str(compiler.compile(Decision(offered, programs)).path))
    with workers.runner() as runner:
        verdicts = runner.call(compare, network, paths, 1, 0, timeout=600).libraries
    assert [verdict.correct for verdict in verdicts] == [True] * len(paths), verdicts
    return paths, artifacts


@pytest.fixture(scope="module")
def opencl(tmp_path_factory):
    require_opencl()
    with WorkerPool(tmp_path_factory.mktemp("work"), "opencl", None, threading.Event()) as workers:
        workers.device = replace(workers.device, shared_bytes=48 << 10, warp=32, multiprocessors=1)
        yield workers


@pytest.mark.parametrize("case", CASES)
def test_every_algorithm_and_fixed_schedule_matches_and_is_clean_under_oclgrind(case, opencl, tmp_path):
    paths, artifacts = libraries(opencl, case)
    assert all("tkd_written" in module.read_text() for module in artifacts.path("kernels").glob("*.module"))
    done = subprocess.run([sys.executable, "-c", RUN, *paths], env=oclgrind_environment(tmp_path), capture_output=True)
    assert (done.returncode, done.stderr.decode()) == (0, "")


def test_a_split_product_whose_program_fails_gets_the_engines_own_schedule(opencl):
    (network,) = store_networks(["products"], [products()], {}, opencl.folder)
    artifacts = Artifacts.beside(network, opencl.device)
    groups = opencl.build(lambda builder: extract(builder, network, opencl.device, artifacts)).groups
    decision = Decision(dict.fromkeys(groups, "split"), {})
    library = NetworkCompiler(opencl, network, artifacts, pytest.fail).compile(decision).path
    with opencl.runner() as runner:
        assert runner.call(is_correct, network, str(library), 0, timeout=120)


def test_half_precision_and_one_launch_for_a_network_on_emulated_cuda(tmp_path, monkeypatch):
    for name, value in build_emulator(tmp_path).items():
        monkeypatch.setenv(name, value)
    with WorkerPool(tmp_path, "cuda", None, threading.Event()) as workers:
        cases = CASES if len(SEEDS) > 1 else (convolutions, products, rows)
        paths = [path for case in cases for path in libraries(workers, case, "float16")[0]]

    def calls(**environment):
        (log := tmp_path / "calls").unlink(missing_ok=True)
        subprocess.run([sys.executable, "-c", RUN, paths[0]], env={**os.environ, "EMULATED_CALLS": log, **environment})
        return log.read_text().split()

    assert calls() == ["mapped", "graph"]
    assert set(calls(EMULATED_NO_GRAPHS="1")) == {"mapped", "kernel"}


def test_evolution_goes_on_from_a_tiling(opencl):
    """The engine takes a tiling's steps as a parent, and TVM builds what comes of it."""
    (network,) = store_networks(["strided"], [strided_and_depthwise()], {}, opencl.folder)
    device, artifacts = opencl.device, Artifacts.beside(network, opencl.device)

    def search(builder):
        task = extract(builder, network, device, artifacts).tasks[0]
        (first, *_) = builder.call(Compiler.search, task, device, None, SearchRequest(), timeout=60).best
        request = SearchRequest([first.program], [first.program], descend=True, evolve=True, wanted=2, prune=False)
        found = builder.call(Compiler.search, task, device, None, request, timeout=300).best
        evolved = next(each.program for each in found if each.origin == "evolution")
        return builder.call(Compiler.build, task, device, evolved, opencl.new_kernel_path(), timeout=120)

    assert b"tkd_kernel_kernel" in Path(opencl.build(search).path).read_bytes()


@pytest.mark.parametrize(
    "make", [lambda: static(classifier(), OPERATORS, weights=UNSIGNED), lambda: dynamic(perceptron())]
)
def test_integer_tilings_and_the_engines_own_schedules_match_on_emulated_cuda(tmp_path, monkeypatch, make):
    for name, value in build_emulator(tmp_path).items():
        monkeypatch.setenv(name, value)
    with WorkerPool(tmp_path, "cuda", None, threading.Event()) as workers:
        compiled, rng = Compiled(workers, make()), np.random.default_rng(0)
        spaces = {
            task.key: space_of(task.computation, workers.device, task.tiled) for task in compiled.extraction.tasks
        }
        programs = {
            key: Program.of([key, workers.device.target], each.write(each.draw(rng))) for key, each in spaces.items()
        }
        assert any(task.name.endswith("_int8") for task in compiled.extraction.tasks)
        assert compiled.is_correct(
            *(str(compiled.compiler.compile(Decision({}, some)).path) for some in (programs, {}))
        )


def test_a_gpu_with_no_dot_product_runs_a_quantised_model_in_floats(opencl):
    compiled = Compiled(opencl, static(convolution()))
    assert not any(task.name.endswith("_int8") for task in compiled.extraction.tasks)
    assert compiled.is_correct(compiled.library())
