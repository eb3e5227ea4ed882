import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import TensorProto, helper

from samples import onnx_model
from tkd_core.errors import InputError
from tkd_core.jobs.graphs import needed_nodes
from tkd_core.jobs.networks import tuning_files
from tkd_core.system.sessions import open_session

node = helper.make_node


@pytest.fixture
def model(tmp_path):
    nodes = [
        node("Cast", ["count"], ["scale"], to=TensorProto.FLOAT),
        node("Mul", ["x", "scale"], ["scaled"], name="scaling"),
        node("Add", ["scaled", "offsets"], ["moved"]),
        node("Mul", ["moved", "w"], ["y"]),
    ]
    parsed = onnx.load_from_string(onnx_model(nodes, {"x": (2,), "offsets": ("n",)}, {"w": (2,)}))
    parsed.graph.input.append(helper.make_tensor_value_info("count", TensorProto.UINT8, []))
    onnx.save(parsed, str(tmp_path / "net.onnx"))
    np.save(tmp_path / "offsets.npy", [1.0, 2.0])
    np.save(tmp_path / "square.npy", np.ones((2, 2)))
    return tmp_path / "net.onnx"


def test_a_model_ends_at_the_named_tensors_and_keeps_only_what_they_need(model):
    (content,) = tuning_files(model, None, ["scaled", "scale"])
    graph = onnx.load_from_string(content).graph
    assert ([value.name for value in graph.input], len(graph.node), len(graph.initializer)) == (["x", "count"], 2, 0)
    scaled, scale = open_session(content, 1).run(None, {"x": np.ones(2, "f4"), "count": np.array(3, "u1")})
    assert (scaled.tolist(), scale) == ([3, 3], 3)


def test_an_input_is_fixed_by_a_number_or_a_file(model):
    (content,) = tuning_files(model, None, ["moved"], {"count": 3, "offsets": model.with_name("offsets.npy")})
    assert open_session(content, 1).run(None, {"x": np.ones(2, "f4")})[0].tolist() == [4, 5]


@pytest.mark.parametrize(
    ("outputs", "fix", "words"),
    [
        (["scaling"], {}, "such as 'scaled'$"),
        (["movd"], {}, "such as 'moved'"),
        (["x"], {}, "no node"),
        ([], {"w": 1}, "its inputs are 'x', 'offsets', 'count'"),
        ([], {"offsets": 1}, "--fix offsets=FILE.npy"),
        ([], {"x": "square.npy"}, r"takes the shape \(2\), not \(2, 2\)"),
        ([], {"x": "net.onnx"}, "not an array"),
        *(([], {"count": number}, "cannot hold") for number in (-1, 256, 0.5, float("nan"), 10**30)),
    ],
)
def test_a_wrong_edit_is_refused(model, monkeypatch, outputs, fix, words):
    monkeypatch.chdir(model.parent)
    with pytest.raises(InputError, match=words):
        tuning_files(model, None, outputs, fix)


@given(st.permutations(range(6)))
def test_the_needed_nodes_come_after_those_that_they_read(order):
    sources = [["x"], ["0"], ["0"], ["2", "1"], ["3"], ["1"]]
    nodes = [node("Sum", sources[n], [str(n)]) for n in order]
    names = [each.output[0] for each in needed_nodes(nodes, ["4"])]
    assert (names[0], sorted(names[1:3]), names[3:]) == ("0", ["1", "2"], ["3", "4"])
