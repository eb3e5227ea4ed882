"""Operators of later opsets, which TVM's importer lacks or misreads, against ONNX Runtime."""

import onnx
import pytest
from onnx import helper

from samples import ENGINE, onnx_model, planned
from tkd_agent.engines.protocol import load_compiler
from tkd_agent.graph.assembly import build_untuned
from tkd_agent.jobs.preparing import store_networks
from tkd_agent.verify.compare import is_correct
from tkd_core.errors import InputError

pytestmark = pytest.mark.engine
node = helper.make_node
AXES = node("Constant", [], ["axes"], value_ints=[1, -1])
SIZES = node("Constant", [], ["sizes"], value_ints=[2, 6, 16])
CASES = {
    **{
        name: (18, [AXES, node(name, ["x", "axes"], ["y"], keepdims=0)])
        for name in ("ReduceMean", "ReduceL2", "ReduceLogSumExp")
    },
    "all axes": (18, [node("ReduceMax", ["x"], ["y"])]),
    "no axis": (18, [node("ReduceSum", ["x"], ["y"], noop_with_empty_axes=1)]),
    "Gelu": (
        20,
        [node("Gelu", ["x"], ["a"], approximate="tanh"), node("Gelu", ["x"], ["b"]), node("Sub", ["a", "b"], ["y"])],
    ),
    "Split": (18, [node("Split", ["x"], ["a", "b", "c"], axis=2, num_outputs=3), node("Add", ["b", "c"], ["y"])]),
    "automatic padding": (13, [node("MaxPool", ["x"], ["y"], kernel_shape=[2], strides=[2], auto_pad="SAME_UPPER")]),
    "Resize": (13, [SIZES, node("Resize", ["x", "", "", "sizes"], ["y"], mode="linear")]),
    "GridSample": (
        20,
        [
            node("Constant", [], ["shape"], value_ints=[1, 6, 7, 2]),
            node("Reshape", ["x", "shape"], ["image"]),
            node("GridSample", ["image", "grid"], ["y"], mode="linear"),
        ],
    ),
    **{
        f"GridSample of {image} by {grid}": (
            20,
            [
                node("Constant", [], ["shape"], value_ints=[1, 6, 7, 2]),
                node("Reshape", ["x", "shape"], ["reshaped"]),
                node("Tanh", ["reshaped"], ["a"]),
                node("Neg", ["a"], ["minus_a"]),
                node("GridSample", [image, grid], ["y"]),
            ],
        )
        for image, grid in (("a", "a"), ("a", "minus_a"), ("minus_a", "a"))
    },
    "GroupNormalization": (21, [node("GroupNormalization", ["x", "scale", "bias"], ["y"], num_groups=2)]),
    "RMSNormalization": (23, [node("RMSNormalization", ["x", "row"], ["y"])]),
}


def check(folder, model):
    engine, library = load_compiler(), str(folder / "model.so")
    (network,) = store_networks(["net"], [model], {}, folder)
    build_untuned(network, engine.describe_device("cpu", 1), library)
    return is_correct(network, library, 0)


@pytest.mark.parametrize(("opset", "nodes"), CASES.values(), ids=CASES)
def test_an_operator_gives_onnx_runtimes_outputs(tmp_path, opset, nodes):
    assert check(
        tmp_path,
        onnx_model(
            nodes, {"x": (2, 6, 7)}, {"scale": (6,), "bias": (6,), "row": (7,), "grid": (1, 3, 4, 2)}, opset=opset
        ),
    )


def test_a_convolution_of_one_channel_has_a_task(tmp_path):
    model = onnx_model([node("Conv", ["x", "w"], ["y"])], {"x": (1, 1, 9, 9)}, {"w": (1, 1, 3, 3)})
    engine, (network,) = load_compiler(), store_networks(["net"], [model], {}, tmp_path)
    assert planned(network, engine.describe_device("cpu", 1))[1].tasks


def test_a_local_function_is_inlined(tmp_path):
    model = onnx.load_from_string(onnx_model([node("Twice", ["x"], ["y"], domain="own")], {"x": (4,)}, domains=["own"]))
    body = [node("Add", ["a", "a"], ["b"])]
    model.functions.append(helper.make_function("own", "Twice", ["a"], ["b"], body, model.opset_import[:1]))
    model.ir_version = 8
    assert check(tmp_path, model.SerializeToString())


TO_INTEGERS = node("Cast", ["x"], ["n"], to=onnx.TensorProto.INT64)


@pytest.mark.parametrize(
    ("nodes", "words"),
    [
        ([node("NonZero", ["x"], ["a"]), node("ReduceMax", ["a"], ["y"])], "depend on its data, through NonZero"),
        ([TO_INTEGERS, node("Reshape", ["x", "n"], ["y"])], "its data, through Reshape|the Reshape operator"),
        ([TO_INTEGERS, node("ReduceSum", ["x", "n"], ["y"], name="total")], "the ReduceSum operator 'total' of net"),
        ([node("Relu", ["x"], ["a"]), node("Concat", ["a", "x"], ["b"], axis=3), node("Relu", ["b"], ["y"])], "Concat"),
    ],
)
def test_a_refusal_names_the_operator(tmp_path, nodes, words):
    with pytest.raises(InputError, match=words):
        check(tmp_path, onnx_model(nodes, {"x": (1,)}))


@pytest.mark.skipif(ENGINE != "ansor", reason="Relax's importer types each node as it goes")
def test_the_work_of_reading_a_node_does_not_grow_with_the_nodes_before_it(tmp_path, monkeypatch):
    from tvm.relay.frontend import onnx as importer

    from tkd_agent.engines.ansor.graph.importing import untuned_module
    from tkd_agent.engines.ansor.graph.rewriting import in_order

    sizes, fold = [], importer.fold_constant
    monkeypatch.setattr(importer, "fold_constant", lambda graph: sizes.append(len(in_order(graph))) or fold(graph))
    nodes = [helper.make_node("Tanh", [f"x{n}"], [f"x{n + 1}"]) for n in range(40)]
    (network,) = store_networks(["chain"], [onnx_model(nodes, {"x0": (4,)})], {}, tmp_path)
    whole = len(in_order(untuned_module(network)["main"].body))
    assert (len(sizes), sizes[-1] == sizes[0], whole > 40) == (40, True, True)
