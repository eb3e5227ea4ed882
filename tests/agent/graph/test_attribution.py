from onnx import helper, load_from_string

from samples import onnx_model
from tkd_agent.graph.attribution import nodes_of

node = helper.make_node


def test_every_node_that_runs_is_counted_with_the_nearest_kernel():
    nodes = [
        node("Transpose", ["w"], ["folded"], name="folded"),
        node("Pad", ["x", "pads"], ["a"], name="pad"),
        node("Conv", ["a", "folded"], ["b"], name="conv"),
        node("BatchNormalization", ["b"], ["c"], name="norm"),
        node("Flatten", ["c"], ["d"]),
        node("LayerNormalization", ["d"], ["e"], name="layer"),
        node("Reshape", ["e", "pads"], ["y"], name="last"),
    ]
    graph = load_from_string(onnx_model(nodes, {"x": (1,)}, {"w": (1,), "pads": (1,)})).graph
    found = nodes_of(graph, [(), ("b", "unknown"), ("e",), ("e",)])
    assert found == [[], ["pad", "conv", "norm"], ["d", "layer"], ["layer", "last"]]
