import io
from contextlib import suppress

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import TensorProto, helper

from samples import onnx_model, tiny_network
from tkd_agent.jobs.preparing import store_to_tune
from tkd_agent.verify.compare import first_case, try_reference
from tkd_core.errors import InputError
from tkd_core.jobs.specs import TuneJob

TEXT = onnx_model([helper.make_node("Sum", ["a:0", "b", "c"], ["y"])], {"a:0": ("n", "t"), "b": ("n", "t"), "c": (1,)})


def npy(array):
    np.save(content := io.BytesIO(), array)
    return content.getvalue()


def store(folder, model, shapes=None, **samples):
    job = TuneJob(names=("net",), shapes=shapes or {}, samples=tuple(samples))
    paths = [folder / f"given-{number}" for number in range(1 + len(samples))]
    for path, content in zip(paths, [model, *map(npy, samples.values())]):
        path.write_bytes(content)
    return store_to_tune(job, paths, folder)


@pytest.mark.parametrize("shapes", [{"a:0": (2, 5), "b": (2, 5)}, {"b": (2, 5)}, {"": (2, 5)}, {"n": (2,), "t": (5,)}])
def test_shapes_come_by_input_by_dimension_or_for_all(tmp_path, shapes):
    network = store(tmp_path, TEXT, shapes)
    assert [shape for _, shape in network.inputs.values()] == [(2, 5), (2, 5), (1,)]
    assert network.sized == ("a:0", "b")


def test_real_data_gives_its_shape_and_is_what_the_check_runs(tmp_path):
    data = np.arange(6.0).reshape(2, 3)
    inputs, (output,) = first_case(store(tmp_path, TEXT, b=data), 0)
    np.testing.assert_allclose(output, inputs["a:0"] + data + inputs["c"], atol=1e-5)


@pytest.mark.parametrize(
    ("shapes", "samples", "words"),
    [
        ({"n": (2,)}, {}, "dimension 't' of input 'a:0' has no size"),
        ({"n": (2, 3)}, {}, "not an input"),
        ({"": (2,)}, {}, "does not fit input 'a:0', which takes <n>,<t>"),
        ({}, {"d": np.zeros(1)}, "no input 'd'"),
        ({"b": (2, 2)}, {"b": np.zeros((2, 3))}, r"takes float32 \(2, 2\), not float64 \(2, 3\)"),
        ({}, {"b": np.array([["text"]])}, "takes float32"),
        ({}, {"b": np.array([[None]])}, "not an array"),
    ],
)
def test_a_wrong_shape_or_sample_is_named(tmp_path, shapes, samples, words):
    with pytest.raises(InputError, match=words):
        store(tmp_path, TEXT, shapes, **samples)


def test_an_opset_that_onnx_runtime_lacks_is_converted(tmp_path):
    old = onnx_model([helper.make_node("Add", ["x", "x"], ["y"], broadcast=1)], {"x": (4,)}, opset=6)
    inputs, (output,) = first_case(store(tmp_path, old), 0)
    np.testing.assert_allclose(output, 2 * inputs["x"])


def test_what_cannot_be_built_or_checked_is_refused_before_any_work(tmp_path):
    noisy = onnx_model([helper.make_node("RandomNormalLike", ["x"], ["y"])], {"x": (9,)})
    with pytest.raises(InputError, match="other outputs at every run"):
        try_reference(store(tmp_path, noisy), 0)

    model = onnx.load_from_string(tiny_network())
    model.graph.input[0].type.tensor_type.elem_type = TensorProto.STRING
    with pytest.raises(InputError, match="input 'x' of net holds string"):
        store(tmp_path, model.SerializeToString())

    model.graph.node[0].attribute.add().t.data_location = TensorProto.EXTERNAL
    with pytest.raises(InputError, match="weights in other files"):
        store(tmp_path, model.SerializeToString())


@given(st.integers(0, len(TEXT)), st.integers(0, 3), st.binary(max_size=3))
def test_a_damaged_model_is_stored_or_refused(tmp_path_factory, place, cut, noise):
    with suppress(InputError):
        network = store(tmp_path_factory.getbasetemp(), TEXT[:place] + noise + TEXT[place + cut :], {"": (2, 5)})
        assert all(np.dtype(dtype).kind in "biuf" for dtype, _ in network.inputs.values())
