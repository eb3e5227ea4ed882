"""Each rewritten model is run in ONNX Runtime beside the one that it was made from."""

from collections import Counter

import numpy as np
import onnx
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from onnx import helper, numpy_helper

from fake_pool import DEVICE
from samples import onnx_model
from tkd_agent.frontend.rewriting import rewritten
from tkd_agent.frontend.simplify import simplified
from tkd_agent.jobs.preparing import store_networks
from tkd_agent.verify.compare import first_case

node = helper.make_node


def constant(name, *values):
    return node("Constant", [], [name], value=numpy_helper.from_array(np.array(values, np.int64)))


def operators_after_rewriting(folder, nodes, inputs, weights, lanes=1, opset=13):
    (network,) = store_networks(["sample"], [onnx_model(nodes, inputs, weights, opset=opset)], {}, folder)
    with simplified(network, DEVICE) as plain:
        faster = rewritten(plain, folder / "rewritten.onnx", lanes)
        np.testing.assert_allclose(*(first_case(each, 0).outputs[0] for each in (faster, network)), atol=1e-5)
        return Counter(each.op_type for each in faster.graph().graph.node)


def pairs(least, most):
    return st.lists(st.integers(least, most), min_size=2, max_size=2)


@settings(max_examples=60)
@given(pairs(1, 5), pairs(1, 3), pairs(0, 3), pairs(0, 3), pairs(0, 2), st.booleans())
def test_a_transposed_convolution_becomes_a_plain_one(tmp_path_factory, window, strides, before, after, extra, bias):
    assume(all(more < stride for more, stride in zip(extra, strides)))
    options = {"strides": strides, "pads": before + after, "output_padding": extra}
    nodes = [node("ConvTranspose", ["x", "filters", "bias"][: 2 + bias], ["y"], **options)]
    weights = {"filters": (3, 4, *window), "bias": (4,)}
    found = operators_after_rewriting(tmp_path_factory.mktemp("up"), nodes, {"x": (2, 3, 8, 9)}, weights)
    assert (found["ConvTranspose"], found["Conv"]) == (0, 1)


def shuffle(given, name, channels):
    return [
        constant(f"{name} groups", 1, 2, channels // 2, 5, 6),
        node("Reshape", [given, f"{name} groups"], [f"{name} a"]),
        node("Transpose", [f"{name} a"], [f"{name} b"], perm=[0, 2, 1, 3, 4]),
        constant(f"{name} whole", 1, channels, 5, 6),
        node("Reshape", [f"{name} b", f"{name} whole"], [name]),
    ]


def shufflenet(blocks, channels):
    """Each block splits its channels, convolves one half, joins the halves and shuffles them."""
    half, nodes = channels // 2, [node("Conv", ["x", "stem"], ["x0"])]
    weights = {"stem": (channels, 3, 1, 1)}
    for n in range(blocks):
        weights.update(
            {
                f"depthwise{n}": (half, 1, 3, 3),
                f"offset{n}": (half,),
                f"mix{n}": (half, half, 1, 1),
                f"bias{n}": (half,),
            }
        )
        nodes += [
            node("Split", [f"x{n}"], [f"left{n}", f"right{n}"], axis=1),
            node("Conv", [f"right{n}", f"depthwise{n}", f"offset{n}"], [f"a{n}"], group=half, pads=[1] * 4),
            node("Conv", [f"a{n}", f"mix{n}", f"bias{n}"], [f"b{n}"]),
            node("Relu", [f"b{n}"], [f"c{n}"]),
            node("Concat", [f"left{n}", f"c{n}"], [f"d{n}"], axis=1),
            *shuffle(f"d{n}", f"x{n + 1}", channels),
        ]
    return nodes, weights


def test_shuffles_between_convolutions_become_copies_of_a_few_runs(tmp_path):
    nodes, weights = shufflenet(3, 48)
    nodes += [node("MaxPool", ["x3"], ["pooled"], kernel_shape=[2, 2]), node("Conv", ["pooled", "last"], ["y"])]
    found = operators_after_rewriting(tmp_path, nodes, {"x": (1, 3, 5, 6)}, {**weights, "last": (4, 48, 1, 1)})
    assert found.keys() <= {"Conv", "Relu", "MaxPool", "Slice", "Concat", "Identity"}
    assert found["Slice"] <= 10


@pytest.mark.parametrize("last", [[], [node("Softmax", ["x2"], ["y"], axis=1)], [node("Add", ["x2", "d1"], ["y"])]])
@pytest.mark.parametrize("channels", [8, 48])
def test_channels_keep_their_order_where_it_shows(tmp_path, last, channels):
    nodes, weights = shufflenet(2, channels)
    assert "Reshape" not in operators_after_rewriting(tmp_path, nodes + last, {"x": (1, 3, 5, 6)}, weights)


@pytest.mark.parametrize("order", [[0, 1, 3, 2], [0, 2, 1, 3], [1, 0, 2, 3]])
def test_a_move_of_pixels_is_not_taken_for_one_of_channels(tmp_path, order):
    nodes = [
        node("Conv", ["x", "w"], ["a"]),
        node("Transpose", ["a"], ["b"], perm=order),
        node("Conv", ["b", "w"], ["y"]),
    ]
    assert operators_after_rewriting(tmp_path, nodes, {"x": (4, 4, 4, 4)}, {"w": (4, 4, 1, 1)})["Transpose"] == 1


def filters_after_rewriting(folder, nodes, inputs, weights):
    operators_after_rewriting(folder, nodes, inputs, weights, lanes=16)
    graph = onnx.load(folder / "rewritten.onnx").graph
    shapes = {weight.name: tuple(weight.dims) for weight in graph.initializer}
    return [shapes[each.input[1]] for each in graph.node if each.op_type == "Conv"]


def gated_block(channels):
    nodes = [
        node("Conv", ["x", "expand", "bias"], ["a"]),
        node("Sigmoid", ["a"], ["b"]),  # which is not zero in the added channels
        node("Conv", ["b", "window"], ["c"], group=channels, pads=[1] * 4),
        node("GlobalAveragePool", ["c"], ["d"]),
        node("Mul", ["c", "d"], ["e"]),
        node("Conv", ["e", "project"], ["f"]),
    ]
    shapes = (channels, 5, 1, 1), (channels,), (channels, 1, 3, 3), (16, channels, 1, 1)
    return nodes, dict(zip(["expand", "bias", "window", "project"], shapes))


def test_a_blocks_channels_are_padded_from_end_to_end(tmp_path):
    nodes, weights = gated_block(72)
    found = filters_after_rewriting(tmp_path, nodes, {"x": (2, 5, 6, 7)}, weights)
    assert found == [(80, 5, 1, 1), (80, 1, 3, 3), (16, 80, 1, 1)]


def test_a_reader_that_counts_the_channels_gets_only_the_real_ones(tmp_path):
    nodes, weights = gated_block(24)
    nodes += [node("ReduceMean", ["b"], ["mean"], axes=[1]), node("Add", ["f", "mean"], ["y"])]
    assert filters_after_rewriting(tmp_path, nodes, {"x": (1, 5, 6, 7)}, weights)[1] == (32, 1, 3, 3)


def test_channels_stay_as_they_are_if_too_many_would_be_added(tmp_path):
    nodes, weights = gated_block(20)
    operators_after_rewriting(tmp_path, nodes, {"x": (1, 5, 6, 7)}, weights, lanes=16)
    assert not (tmp_path / "rewritten.onnx").exists()


@pytest.mark.parametrize(("groups", "each", "parts"), [(2, 16, 2), (8, 4, 2), (3, 2, 1)])
def test_a_convolution_in_groups_becomes_plain_ones_that_fill_a_vector(tmp_path, groups, each, parts):
    nodes = [node("Conv", ["x", "filters", "bias"], ["a"], group=groups, pads=[1] * 4), node("Relu", ["a"], ["y"])]
    weights = {"filters": (groups * each, 3, 3, 3), "bias": (groups * each,)}
    found = filters_after_rewriting(tmp_path, nodes, {"x": (2, 3 * groups, 6, 7)}, weights)
    assert found == [(groups * each // parts, 3 * groups // parts, 3, 3)] * parts


def test_convolutions_over_a_sequence_change_the_layout_only_at_their_ends(tmp_path):
    nodes = [
        node("Conv", ["x", "first", "bias"], ["a"], pads=[4, 0], dilations=[2]),
        node("Tanh", ["a"], ["b"]),
        node("Conv", ["b", "second"], ["c"], auto_pad="SAME_UPPER"),
        node("Add", ["b", "c"], ["d"]),
        node("Mul", ["d", "scale"], ["e"]),
        node("MaxPool", ["e"], ["f"], kernel_shape=[3], strides=[2]),
        node("ConvTranspose", ["f", "up"], ["y"], strides=[2]),
    ]
    weights = {"first": (16, 3, 3), "bias": (16,), "second": (16, 16, 4), "scale": (16, 1), "up": (16, 8, 2)}
    assert filters_after_rewriting(tmp_path, nodes, {"x": (2, 3, 41)}, weights)[:2] == [(16, 3, 3, 1), (16, 16, 4, 1)]
    between = [each.op_type for each in onnx.load(tmp_path / "rewritten.onnx").graph.node][:8]
    assert between == ["Reshape", "Conv", "Tanh", "Conv", "Add", "Mul", "MaxPool", "Conv"]


def test_an_old_model_keeps_its_large_weights(tmp_path):
    nodes = [node("Conv", ["x", "filters"], ["a"]), node("ConvTranspose", ["a", "up"], ["y"], strides=[2, 2])]
    weights = {"filters": (128, 256, 1, 1), "up": (128, 4, 2, 2)}
    assert operators_after_rewriting(tmp_path, nodes, {"x": (1, 256, 2, 2)}, weights, opset=9)["Conv"] == 2
