"""Whole networks, from ONNX to a library that matches ONNX Runtime, by a real worker."""

import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
from msgspec.structs import replace
from onnx import TensorProto, helper, numpy_helper

from assembling import Compiled, with_outputs
from samples import broken, onnx_model, tiny_network
from tkd_agent.engines.protocol import Compiler, Decision
from tkd_agent.frontend.inputs import sample_inputs, save_arrays
from tkd_agent.graph.assembly import build_order, list_orders
from tkd_agent.jobs.compiling import NetworkCompiler
from tkd_agent.measure.in_network import described_kernels, profile_libraries
from tkd_agent.runtime.binding import Library
from tkd_agent.verify.compare import run_and_time

pytestmark = pytest.mark.engine
node = helper.make_node


def test_every_algorithm_matches_with_odd_sizes_uneven_padding_and_fused_tails(workers):
    nodes = [
        node("Conv", ["x", "first", "bias"], ["a"], pads=[0, 2, 1, 1]),
        node("Relu", ["a"], ["b"]),
        node("Conv", ["b", "second"], ["c"], pads=[1] * 4),
        node("Sum", ["c", "b"], ["y"]),
    ]
    weights = {"first": (9, 8, 3, 3), "bias": (9,), "second": (9, 9, 3, 3)}
    compiled = Compiled(workers, onnx_model(nodes, {"x": (2, 8, 14, 15)}, weights))
    names = ["direct", "winograd-2", "winograd-4", "channels-first", "padded"]
    assert [[algorithm.name for algorithm in algorithms] for algorithms in compiled.extraction.groups.values()] == [
        names
    ] * 2
    assert compiled.is_correct(*map(compiled.library, names), compiled.library(pick=0))


def test_branches_tuples_and_shared_weights_keep_their_memory_apart(workers):
    nodes = [
        node("Conv", ["x", "filters"], ["a"], pads=[0, 0, 1, 1], strides=[2, 2]),
        node("Conv", ["x", "filters"], ["b"], pads=[1, 1, 0, 0], strides=[2, 2]),  # the same task, padded elsewhere
        node("Concat", ["a", "b"], ["c"], axis=1),
        node("Conv", ["c", "depthwise"], ["d"], pads=[1] * 4, group=32),
        node("Split", ["d"], ["e", "f"], axis=1),
        node("MaxPool", ["e"], ["g"], kernel_shape=[3, 3], pads=[1] * 4),
        node("GlobalAveragePool", ["f"], ["h"]),
        node("Mul", ["g", "h"], ["i"]),
        node("Flatten", ["i"], ["j"], axis=2),
        node("MatMul", ["j", "matrix"], ["k"]),
        node("Flatten", ["k"], ["y"], axis=0),
    ]
    weights = {"filters": (16, 4, 3, 3), "depthwise": (32, 1, 3, 3), "matrix": (36, 24)}
    compiled = Compiled(workers, with_outputs(onnx_model(nodes, {"x": (1, 4, 12, 12)}, weights), "a", "j"))
    assert all(task.tiled for task in compiled.extraction.tasks)
    assert compiled.is_correct(*(compiled.library(pick=pick) for pick in (1, 3)))


@pytest.mark.parametrize("length", [32, 19])
def test_attention_matches_and_packs_only_constants(workers, length):
    nodes = [
        node("MatMul", ["x", "matrix"], ["queries"]),
        node("Transpose", ["x"], ["keys"], perm=[0, 2, 1]),
        node("MatMul", ["queries", "keys"], ["scores"]),
        node("Softmax", ["scores"], ["weights"], axis=-1),
        node("ReduceMean", ["scores"], ["mean"], axes=[-1]),
        node("Add", ["weights", "mean"], ["shifted"]),
        node("Constant", [], ["last"], value=numpy_helper.from_array(np.array([-1]))),
        node("ReduceSum", ["shifted", "last"], ["y"]),
    ]
    model = with_outputs(onnx_model(nodes, {"x": (2, length, 16)}, {"matrix": (16, 16)}), "weights", "shifted")
    compiled = Compiled(workers, model)
    tasks = compiled.extraction.tasks
    kinds = {
        (task.arguments[1].constant, any(read.packed for op in task.computation for read in op.reads))
        for task in tasks
        if task.tiled
    }
    assert kinds == {(True, True), (False, False)}
    assert any("sum" in task.name for task in tasks if not task.tiled)
    assert compiled.is_correct(compiled.library(), compiled.library("untuned"), compiled.library("padded"))
    padded = [
        algorithm
        for algorithms in compiled.extraction.groups.values()
        for algorithm in algorithms
        if algorithm.name == "padded"
    ]
    assert len(padded) == (2 if length % 2 else 0)


def test_a_decoder_with_a_scalar_result_keeps_its_tasks(workers):
    nodes = [
        node("Conv", ["x", "filters"], ["a"], pads=[1] * 4),
        node("ConvTranspose", ["a", "upwards"], ["b"], strides=[2, 2]),
        node("Mul", ["b", "b"], ["c"]),
        node("ReduceMean", ["c"], ["d"], keepdims=0),
        node("Sqrt", ["d"], ["y"]),
    ]
    compiled = Compiled(
        workers, onnx_model(nodes, {"x": (1, 4, 8, 8)}, {"filters": (16, 4, 3, 3), "upwards": (16, 4, 2, 2)})
    )
    assert any(task.tiled for task in compiled.extraction.tasks)
    assert compiled.is_correct(compiled.library("untuned"))


def test_a_profile_has_every_kernel_with_its_onnx_nodes(workers, tmp_path):
    nodes = [node("Conv", ["x", "first"], ["a"], pads=[1] * 4), node("Relu", ["a"], ["b"])]
    nodes += [node("Conv", ["b", "second"], ["c"], pads=[1] * 4), node("Relu", ["c"], ["d"])]  # the same kernels again
    nodes += [node("Flatten", ["d"], ["e"]), node("MatMul", ["e", "matrix"], ["y"])]
    weights = {"first": (16, 16, 3, 3), "second": (16, 16, 3, 3), "matrix": (16 * 8 * 8, 16)}
    compiled = Compiled(workers, onnx_model(nodes, {"x": (1, 16, 8, 8)}, weights))
    save_arrays(tmp_path / "x.npz", sample_inputs(compiled.network.inputs, 0))
    library = compiled.library("winograd-2")
    kernels = compiled.worker.call(profile_libraries, [library], str(tmp_path / "x.npz"), 0.0, timeout=60)[0].kernels
    assert all(kernel.ms > 0 for kernel in kernels)
    assert [each.nodes for each in kernels if each.algorithm == "winograd-2"] == [["a", "b"]] * 3 + [["c", "d"]] * 3
    assert {name for kernel in kernels for name in kernel.nodes} == {*"abcdey"}
    assert "y" in kernels[-2].nodes


def test_what_only_moves_elements_is_copied_in_runs(workers):
    nodes = [
        node("Conv", ["x", "filters"], ["a"], strides=[2, 2]),
        node("ConvTranspose", ["a", "upwards"], ["b"], strides=[2, 2]),
        node("Constant", [], ["twice"], value=numpy_helper.from_array(np.array([1, 1, 2, 2], "f4"))),
        node("Resize", ["a", "", "twice"], ["c"], coordinate_transformation_mode="asymmetric", nearest_mode="floor"),
        node("Concat", ["b", "c"], ["d"], axis=1),
        node("Conv", ["d", "last"], ["y"]),
    ]
    weights = {"filters": (16, 3, 1, 1), "upwards": (16, 16, 2, 2), "last": (16, 32, 1, 1)}
    compiled = Compiled(workers, onnx_model(nodes, {"x": (1, 3, 12, 20)}, weights))
    orders = [order for order in list_orders(compiled.artifacts, Decision({}, {})) if not order.task]
    built = [
        compiled.worker.call(build_order, compiled.artifacts, compiled.device, order, str(workers.folder), timeout=60)
        for order in orders
    ]
    assert len(built) >= 3 and all(kernel.code.is_copy for kernel in built)
    assert compiled.is_correct(compiled.library())


def test_chained_kernels_give_the_very_numbers_that_they_give_alone(workers, monkeypatch):
    monkeypatch.setattr(workers, "device", replace(workers.device, l2_bytes=1 << 20))
    nodes = [
        node("Conv", ["x", "stem"], ["a"], pads=[1] * 4),
        node("MaxPool", ["a"], ["b"], kernel_shape=[3, 3], pads=[0, 1, 2, 1], strides=[2, 2]),
        node("Conv", ["b", "expand"], ["c"]),
        node("Conv", ["c", "depthwise"], ["d"], pads=[3, 2, 1, 2], dilations=[2, 2], group=64),
        node("Conv", ["d", "project"], ["e"]),
        node("Add", ["e", "b"], ["f"]),
        node("Conv", ["f", "window"], ["y"], pads=[1] * 4),
    ]
    shapes = (16, 3, 3, 3), (64, 16, 1, 1), (64, 1, 3, 3), (16, 64, 1, 1), (16, 16, 3, 3)
    weights = dict(zip(["stem", "expand", "depthwise", "project", "window"], shapes))
    compiled = Compiled(workers, onnx_model(nodes, {"x": (2, 3, 196, 160)}, weights))
    chained, alone = (Path(compiled.library("winograd-4", chains=chains)) for chains in (True, False))
    in_chains = {
        name for kernel in described_kernels(chained) if kernel.chain for name in (*kernel.nodes, kernel.algorithm)
    }
    assert in_chains >= {*"abcd", "winograd-4"} and not any(kernel.chain for kernel in described_kernels(alone))
    inputs = sample_inputs(compiled.network.inputs, 0)
    np.testing.assert_array_equal(*(Library(path)(inputs)[0] for path in (chained, alone)))
    assert compiled.is_correct(str(chained))


def test_a_kernel_asks_for_its_next_weights(workers):
    compiled = Compiled(
        workers, onnx_model([node("MatMul", ["x", "matrix"], ["y"])], {"x": (24, 256)}, {"matrix": (256, 192)})
    )
    library = compiled.library()
    assert re.search(r"prefetcht1|pldl2keep", subprocess.check_output(["objdump", "-d", library], text=True))
    assert compiled.is_correct(library)


@pytest.mark.parametrize(("name", "options"), [("LeakyRelu", {"alpha": 0.1}), ("HardSigmoid", {"alpha": 0.3})])
def test_an_activation_stays_in_its_convolutions_kernel(workers, name, options):
    nodes = [
        node("Conv", ["x", "filters"], ["a"]),
        node(name, ["a"], ["b"], **options),
        node("Conv", ["b", "filters"], ["y"]),
    ]
    compiled = Compiled(workers, onnx_model(nodes, {"x": (1, 16, 6, 6)}, {"filters": (16, 16, 1, 1)}))
    assert len(compiled.artifacts.read_plan().layers) == 4  # with a change of layout at each end
    assert compiled.is_correct(compiled.library())


def test_a_computed_gate_leaves_the_next_weights_constant(workers):
    nodes = [
        node("Sigmoid", ["x"], ["gate"]),
        node("Mul", ["x", "gate"], ["a"]),
        node("Gemm", ["a", "matrix"], ["y"], transB=1),
    ]
    (task,) = Compiled(workers, onnx_model(nodes, {"x": (1, 16)}, {"matrix": (32, 16)})).extraction.tasks
    assert [argument.constant for argument in task.arguments] == [False, True, False]


def test_quantised_and_half_precision_operators_and_weights_that_cannot_be_packed(workers):
    nodes = [
        node("Constant", [], ["scale"], value=numpy_helper.from_array(np.float32(0.05))),
        node("Constant", [], ["zero"], value=numpy_helper.from_array(np.uint8(128))),
        node("QuantizeLinear", ["x", "scale", "zero"], ["a"]),
        node("DequantizeLinear", ["a", "scale", "zero"], ["b"]),
        node("Gemm", ["b", "square"], ["c"], transB=1),
        node("Add", ["c", "square"], ["twice"]),
        node("MatMul", ["vector", "matrix"], ["d"]),
        node("Cast", ["x"], ["e"], to=TensorProto.FLOAT16),
        node("Erf", ["e"], ["f"]),
        node("Cast", ["f"], ["g"], to=TensorProto.FLOAT),
        node("Add", ["g", "x"], ["y"]),
    ]
    model = onnx_model(nodes, {"x": (16, 16), "vector": (64,)}, {"square": (16, 16), "matrix": (64, 32)})
    compiled = Compiled(workers, with_outputs(model, "twice", "d"))
    for task in compiled.extraction.tasks:
        (program,) = compiled.worker.call(Compiler.sample, task, compiled.device, 1, 0, timeout=60)
        compiled.worker.call(Compiler.build, task, compiled.device, program, workers.new_kernel_path(), timeout=60)
    assert len(compiled.extraction.tasks) == 2
    assert compiled.is_correct(compiled.library())


def test_a_program_that_cannot_be_built_costs_only_its_own_task(workers):
    compiled, notes = Compiled(workers, tiny_network()), []
    direct = [
        task
        for task in compiled.extraction.tasks
        if any(task.key in w[0].tasks for w in compiled.extraction.groups.values())
    ]
    programs = {t.key: compiled.worker.call(Compiler.sample, t, compiled.device, 2, 0, timeout=60)[0] for t in direct}
    programs[direct[0].key] = broken(programs[direct[0].key])
    compiler = NetworkCompiler(workers, compiled.network, compiled.artifacts, notes.append)
    path, applied = compiler.compile(Decision({}, programs))
    assert (len(programs), list(applied.programs)) == (2, [direct[1].key])
    assert [note[:31] for note in notes] == ["1 of the chosen programs failed"]
    assert compiled.is_correct(str(path))


def test_vector_functions_are_accurate_everywhere(workers, tmp_path):
    from scipy.special import erf, expit

    exact = {"Exp": np.exp, "Sigmoid": expit, "Tanh": np.tanh, "Erf": erf}
    x = np.concatenate([sign * np.geomspace(1e-6, 87, 2044) for sign in (1, -1)])
    x = np.append(x, [0, 88.7, 89, -200, 1e30, np.inf, -np.inf, np.nan]).astype("f4").reshape(64, 64)
    nodes = [node(name, ["x"], [name]) for name in exact]
    model = with_outputs(onnx_model(nodes, {"x": x.shape}), *list(exact)[:-1])
    compiled = Compiled(workers, model)
    library = compiled.library()
    with open(library, "rb") as file:
        assert b"erff" not in file.read()
    np.savez(tmp_path / "arrays.npz", x)
    compiled.worker.call(run_and_time, library, ["x"], str(tmp_path / "arrays.npz"), timeout=60)
    with np.load(tmp_path / "arrays.npz") as found, np.errstate(over="ignore"):
        for name, values in zip(["Erf", *exact], found.values()):
            np.testing.assert_allclose(values, exact[name](x.astype(float)).astype("f4"), rtol=1e-5, atol=1e-37)
