"""Each simplified model is run in ONNX Runtime beside the one that it was made from."""

import random
from collections import Counter

import numpy as np
import onnx
import onnxruntime
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from msgspec.structs import replace
from onnx import TensorProto, helper, numpy_helper

import operators
from fake_pool import DEVICE
from samples import onnx_model
from tkd_agent.frontend.inputs import sample_inputs
from tkd_agent.frontend.simplify import simplified
from tkd_agent.jobs.preparing import store_networks
from tkd_core.errors import InputError
from tkd_core.system.sessions import open_session

node = helper.make_node
MICROSOFT = "com.microsoft"
GPU = replace(DEVICE, kind="gpu")

pytestmark = pytest.mark.skipif(onnxruntime.__version__.startswith("1.11."), reason="it cannot load these models")


def constant(name, values, dtype=np.int64):
    return node("Constant", [], [name], value=numpy_helper.from_array(np.array(values, dtype)))


def body(nodes, inputs, outputs):
    """Inputs and outputs are names with element types."""
    declared = ([helper.make_tensor_value_info(*each, None) for each in some.items()] for some in (inputs, outputs))
    return helper.make_graph(nodes, "body", *declared)


def left_of(folder, model, inputs=(), device=DEVICE):
    """Returns the operators of the simplified model, once that has given the model's own outputs."""
    (network,) = store_networks(["net"], [model], {name: each.shape for name, each in dict(inputs).items()}, folder)
    inputs = {**sample_inputs(network.inputs, 0), **dict(inputs)}
    with simplified(network, device) as plain:
        found, expected = (open_session(each.path, 1).run(None, inputs) for each in (plain, network))
        left = plain.graph()
    for ours, theirs in zip(found, expected):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        np.testing.assert_allclose(ours, theirs, rtol=1e-3, atol=2e-5)
    assert [(each.domain, each.version) for each in left.opset_import] == [("", 16)]
    return Counter(each.op_type for each in left.graph.node)


def some(least, most, count=2):
    return st.lists(st.integers(least, most), min_size=count, max_size=count)


def test_a_sample_of_onnxs_own_tests(tmp_path):
    beyond_opset_16 = "test_ai_", "test_bitwise", "test_melweight", "test_training"
    names = [name for name in operators.names() if not name.startswith(beyond_opset_16)]
    refused = set()
    cases = list(filter(None, map(operators.read_case, random.Random(1).sample(names, 400))))
    for case in cases:
        try:
            left_of(tmp_path, case.model.SerializeToString(), case.inputs)
        except InputError:
            refused.add(case.name)
    assert (len(cases) > 250, refused - {"test_loop11", "test_scan_sum"}) == (True, set())


@settings(max_examples=60)
@given(
    st.sampled_from(["MaxPool", "AveragePool", "LpPool"]), some(2, 4), some(1, 3), some(1, 2), some(0, 1, 4), some(0, 1)
)
def test_any_pool(tmp_path_factory, name, sizes, strides, dilations, pads, flags):
    options = {"kernel_shape": sizes, "strides": strides, "dilations": dilations, "pads": pads, "ceil_mode": flags[0]}
    options.update({"count_include_pad": flags[1]} if name == "AveragePool" else {})
    model = onnx_model([node(name, ["x"], ["y"], **options)], {"x": (1, 2, 9, 8)}, opset=19)
    left_of(tmp_path_factory.mktemp("pool"), model)


@settings(max_examples=60)
@given(some(1, 4), some(1, 3), some(1, 2), some(0, 3, 4), some(0, 2), st.sampled_from([1, 2, 4]))
def test_any_transposed_convolution(tmp_path_factory, sizes, strides, dilations, pads, extra, groups):
    assume(all(more < stride for more, stride in zip(extra, strides)))
    options = {"strides": strides, "dilations": dilations, "pads": pads, "output_padding": extra, "group": groups}
    nodes = [node("ConvTranspose", ["x", "w", "b"], ["y"], **options)]
    model = onnx_model(nodes, {"x": (1, 4, 8, 9)}, {"w": (4, 3, *sizes), "b": (3 * groups,)})
    left = left_of(tmp_path_factory.mktemp("up"), model)
    assert not left["ConvTranspose"] or (groups, dilations) == (1, [1, 1])


@settings(max_examples=80)
@given(
    st.sampled_from(["nearest", "linear", "cubic"]),
    st.sampled_from(["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]),
    st.sampled_from(["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]),
    st.lists(st.sampled_from([0.3, 0.5, 0.8, 1.5, 1.7, 2, 3]), min_size=2, max_size=2),
)
def test_any_resize(tmp_path_factory, mode, coordinates, rounding, scales):
    options = {"mode": mode, "coordinate_transformation_mode": coordinates, "nearest_mode": rounding}
    nodes = [constant("scales", [1, 1, *scales], "f4"), node("Resize", ["x", "", "scales"], ["y"], **options)]
    left_of(tmp_path_factory.mktemp("resize"), onnx_model(nodes, {"x": (1, 2, 9, 14)}, opset=19))


@pytest.mark.parametrize("device", [DEVICE, GPU], ids=["looped", "unrolled"])
@pytest.mark.parametrize(
    ("name", "gates", "options", "is_usual"),
    [
        ("RNN", 1, {}, True),
        ("GRU", 3, {}, True),
        ("GRU", 3, {"linear_before_reset": 1}, True),
        ("LSTM", 4, {}, True),
        ("LSTM", 4, {"clip": 0.3, "input_forget": 1}, False),
        (
            "GRU",
            3,
            {"activations": ["HardSigmoid", "Relu"] * 2, "activation_alpha": [0.3, 0.1], "activation_beta": [0.4, 0.5]},
            False,
        ),
    ],
)
def test_a_recurrent_layer(tmp_path, device, name, gates, options, is_usual):
    layer = node(
        name, ["x", "w", "r", "b", "", "h"], ["a", "last"], hidden_size=5, direction="bidirectional", **options
    )
    weights = {"w": (2, 5 * gates, 3), "r": (2, 5 * gates, 5), "b": (2, 10 * gates)}
    model = onnx_model([layer, node("Add", ["a", "last"], ["y"])], {"x": (4, 2, 3), "h": (2, 2, 5)}, weights)
    assert left_of(tmp_path, model, device=device)[name] == (2 if is_usual and device is DEVICE else 0)


MASK = constant("mask", [[1, 1, 1, 0], [1, 1, 0, 0]], "i4")
FUSED = {
    "FusedConv": (["image", "filters"], {"activation": "Clip", "activation_params": [0.0, 0.5]}),
    "FusedGemm": (["matrix", "matrix", "row"], {"activation": "LeakyRelu", "activation_alpha": 0.3, "transB": 1}),
    "FusedMatMul": (["x", "x"], {"transA": 1, "alpha": 0.5}),
    "BiasGelu": (["x", "row"], {}),
    "FastGelu": (["x", "row"], {}),
    "QuickGelu": (["x"], {}),
    "SkipLayerNormalization": (["x", "x", "row", "row", "row"], {}),
    "SkipSimplifiedLayerNormalization": (["x", "x", "row", "row"], {}),
    "EmbedLayerNormalization": (["mask", "mask", "matrix", "matrix", "matrix", "row", "row"], {}),
    "Attention": (["x", "packed", "biases", "mask"], {"num_heads": 2, "unidirectional": 1}),
    "Attention by lengths": (["x", "packed", "biases", "lengths"], {"num_heads": 2}),
    "MultiHeadAttention": (["x", "x", "x", "biases", "mask"], {"num_heads": 2, "scale": 0.3}),
    "RotaryEmbedding": (["x", "positions", "angles", "angles"], {"interleaved": 1}),
}


@pytest.mark.parametrize("name", FUSED)
def test_an_operator_that_onnx_runtime_has_fused_is_taken_apart(tmp_path, name):
    inputs, options = FUSED[name]
    nodes = [MASK, constant("lengths", [3, 2], "i4"), constant("positions", [[0, 1, 2, 3], [3, 4, 5, 6]])]
    outputs = ["y", "counts"] if name == "EmbedLayerNormalization" else ["y"]
    nodes.append(node(name.split()[0], inputs, outputs, domain=MICROSOFT, **options))
    weights = {"filters": (2, 2, 3, 3), "row": (8,), "packed": (8, 24), "biases": (24,), "angles": (9, 2)}
    inputs = {"x": (2, 4, 8), "image": (1, 2, 5, 5), "matrix": (8, 8)}
    left_of(tmp_path, onnx_model(nodes, inputs, weights, domains=[MICROSOFT]))


@pytest.mark.parametrize(
    ("name", "inputs", "options"),
    [
        ("Attention", ["x", "k", "k"], {"is_causal": 1, "softcap": 2.0}),
        ("Attention", ["x", "k", "k", "seen"], {"scale": 0.2}),
        ("Attention", ["flat", "flat", "flat", "bias"], {"q_num_heads": 2, "kv_num_heads": 2}),
        ("RotaryEmbedding", ["x", "angles", "angles", "positions"], {"rotary_embedding_dim": 4}),
        ("RotaryEmbedding", ["flat", "angles", "angles", "positions"], {"num_heads": 2, "interleaved": 1}),
        ("RMSNormalization", ["flat", "row"], {}),
    ],
)
def test_an_operator_of_opset_23(tmp_path, name, inputs, options):
    nodes = [
        constant("seen", np.tri(3, k=1), bool),
        constant("positions", [[2, 0, 1]]),
        node(name, inputs, ["y"], **options),
    ]
    inputs = {"x": (1, 4, 3, 8), "k": (1, 2, 3, 8), "flat": (1, 3, 8)}
    left_of(tmp_path, onnx_model(nodes, inputs, {"bias": (3, 3), "angles": (5, 2), "row": (8,)}, opset=23))


@settings(max_examples=30)
@given(st.sampled_from(["TF", "IDF", "TFIDF"]), some(1, 3), st.integers(0, 3), st.permutations(range(5)))
def test_any_count_of_n_grams(tmp_path_factory, mode, lengths, skipped, columns):
    options = {
        "mode": mode,
        "min_gram_length": min(lengths),
        "max_gram_length": max(lengths),
        "weights": [1.0, 2.0, 3.0, 4.0, 5.0],
    }
    pool = {"pool_int64s": [0, 2, 0, 1, 1, 1, 2, 0, 1], "ngram_counts": [0, 2, 6], "ngram_indexes": columns}
    nodes = [
        node("Cast", ["x"], ["tokens"], to=TensorProto.INT32),
        node("TfIdfVectorizer", ["tokens"], ["y"], max_skip_count=skipped, **options, **pool),
    ]
    x = np.random.default_rng(0).integers(0, 3, (4, 8)).astype("f4")
    assert not left_of(tmp_path_factory.mktemp("grams"), onnx_model(nodes, {"x": x.shape}), {"x": x})["TfIdfVectorizer"]


def test_softplus_keeps_its_digits_at_both_ends(tmp_path):
    x = np.array([-80, -20, -1, 0, 1, 20, 100, 1e30], "f4")
    nodes = [node("Softplus", ["x"], ["a"]), node("Log", ["a"], ["y"])]
    assert not left_of(tmp_path, onnx_model(nodes, {"x": x.shape}), {"x": x})["Softplus"]


def test_an_assignment_to_a_slice_becomes_concatenations(tmp_path):
    indices = np.moveaxis(np.mgrid[1:2, 0:3, 2:4], 0, -1)
    nodes = [constant("indices", indices), node("ScatterND", ["x", "indices", "part"], ["y"])]
    left = left_of(tmp_path, onnx_model(nodes, {"x": (3, 3, 5), "part": (1, 3, 2)}))
    assert (left["Concat"], left["Gather"], left["ScatterND"]) == (2, 0, 0)


def loop_over_rows(count):
    """It sums the rows, and scans a branch that goes by the rank of each."""
    branches = {
        f"{name}_branch": body([node(op, ["sum"], [name])], {}, {name: TensorProto.FLOAT})
        for name, op in (("then", "Abs"), ("else", "Det"))
    }
    steps = [
        node("Gather", ["x", "turn"], ["row"]),
        node("Add", ["earlier", "row"], ["sum"]),
        node("Size", ["row"], ["size"]),
        node("Cast", ["size"], ["has_elements"], to=TensorProto.BOOL),
        node("If", ["has_elements"], ["scanned"], **branches),
        node("Identity", ["going"], ["goes_on"]),
    ]
    given = {"turn": TensorProto.INT64, "going": TensorProto.BOOL, "earlier": TensorProto.FLOAT}
    inner = body(steps, given, {"goes_on": TensorProto.BOOL, "sum": TensorProto.FLOAT, "scanned": TensorProto.FLOAT})
    for scalar in inner.input[:2]:
        scalar.type.tensor_type.shape.SetInParent()
    nodes = [
        node("Relu", ["given"], ["x"]),
        *count,
        node("Loop", ["count", "", "w"], ["total", "each"], "rows", body=inner),
    ]
    return onnx_model([*nodes, node("Add", ["total", "each"], ["y"])], {"given": (3, 4, 4)}, {"w": (4, 4)}, opset=15)


def test_loops_and_branches_that_the_shapes_settle_are_unrolled(tmp_path):
    left = left_of(tmp_path, loop_over_rows([node("Shape", ["x"], ["count"], end=1)]))
    assert (left["Abs"], {"If", "Loop", "Shape", "Size", "Det"} & set(left)) == (3, set())


def test_a_loop_that_the_data_end_is_refused_with_the_outputs_before_it(tmp_path):
    count = [node("Flatten", ["x"], ["flat"], axis=0), node("ArgMax", ["flat"], ["count"], axis=1, keepdims=0)]
    with pytest.raises(InputError, match=r"the Loop operator 'rows' of net runs .*: --outputs count --outputs x$"):
        left_of(tmp_path, loop_over_rows(count))


def test_both_branches_run_if_the_data_decide(tmp_path):
    branches = {
        f"{name}_branch": body([node(op, ["x"], [name])], {}, {name: TensorProto.FLOAT})
        for name, op in (("then", "Abs"), ("else", "Neg"))
    }
    nodes = [node("Less", ["level", "w"], ["is_low"]), node("If", ["is_low"], ["y"], **branches)]
    for level in (-9, 9):
        left_of(
            tmp_path, onnx_model(nodes, {"x": (9,), "level": (1,)}, {"w": (1,)}), {"level": np.full(1, level, "f4")}
        )


def test_an_output_may_be_an_input_a_weight_or_another_output(tmp_path):
    model = onnx.load_from_string(
        onnx_model([node("Neg", ["x"], ["a"]), node("Identity", ["a"], ["y"])], {"x": (2,)}, {"w": (2,)})
    )
    model.graph.output.extend(helper.make_tensor_value_info(name, TensorProto.FLOAT, [2]) for name in "xwa")
    left_of(tmp_path, model.SerializeToString())
