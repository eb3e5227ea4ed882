"""The check, on ONNX Runtime's real answers and on outputs that are written here."""

import numpy as np
import onnx
import onnxruntime
import pytest
from msgspec.structs import replace
from onnx import TensorProto, helper, numpy_helper

from quantised import convolution, static
from samples import onnx_model
from tkd_agent.frontend.inputs import save_arrays
from tkd_agent.jobs.preparing import store_networks
from tkd_agent.verify.compare import first_case, reference_of, try_reference, weak_check
from tkd_core.errors import InputError

node = helper.make_node


def constant(name, value):
    return node("Constant", [], [name], value=numpy_helper.from_array(np.asarray(value)))


def stored(folder, nodes, inputs, weights=(), dtype="f4"):
    model = onnx.load_from_string(onnx_model(nodes, inputs, weights))
    model.graph.output[0].type.tensor_type.elem_type = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return store_networks(["sample"], [model.SerializeToString()], {}, folder)[0]


def always(folder, values):
    """A network whose one output is `values`."""
    return stored(folder, [constant("y", values)], {"x": (1,)}, dtype=values.dtype)


def passes(network, change):
    """Whether a library passes that gives `change` of each right answer."""
    reference = reference_of(network, 0)
    return reference.assess([[np.asarray(change(each.values.copy()))] for (each,) in reference.expected]).fault is None


MASKED = np.array([-1e9, 0.1, 0.9], "f4")
MOSTLY_MASKED = np.array([-1e4 + 0.5 * n for n in range(30)] + [0.1, 0.9], "f4")


@pytest.mark.parametrize(
    ("expected", "found", "right"),
    [
        (MASKED, [-1e9, 500, -500], False),
        (MASKED, [-1e9, 0.11, 0.9], False),
        (MASKED, [-1.0001e9, 0.1001, 0.9], True),
        (MOSTLY_MASKED, [*MOSTLY_MASKED[:-1], 0.8], False),
        (np.array([30000, 7]), [30000, 25], False),
        (np.array([2**62, 7]), [2**62 + 1, 7], False),
        (np.array([30000, 7]), [30000, 7], True),
        (np.array([True, False]), [True, True], False),
        (np.array([10, 0, 1], "f4"), [10, 1e-5, 1], True),
        (np.array([10, 0, 1], "f4"), [10, np.nan, 1], False),
        (np.array([10, -np.inf, np.nan], "f4"), [10, -np.inf, np.nan], True),
        (np.array([10, -np.inf], "f4"), [10, -3e38], False),
        (np.array([10, 1], "f4"), [10], False),
        (np.array(10, "f4"), 10.05, False),
        (np.array(10, "f2"), 10.05, True),
    ],
)
def test_each_element_is_judged_by_its_own_size(tmp_path, expected, found, right):
    assert passes(always(tmp_path, expected), lambda _: np.array(found, expected.dtype)) == right


def test_a_fault_is_placed_and_counted(tmp_path):
    reference = reference_of(always(tmp_path, np.ones((2, 3), "f4")), 0)
    found = np.array([[1, 2, 1], [1, 1, 4]], "f4")
    assert reference.assess([[found]]) == (3, "output 'y' has 4.0 for 1.0 at [1, 2], and 2 of its 6 elements are wrong")


@pytest.mark.parametrize(("tolerance", "right"), [(None, False), (0.1, True), (0.01, False)])
def test_the_users_tolerance_takes_the_place_of_the_usual_one(tmp_path, tolerance, right):
    assert passes(replace(always(tmp_path, MASKED), tolerance=tolerance), lambda y: 1.05 * y) == right


def test_a_model_that_loses_digits_is_allowed_the_noise_of_its_reference(tmp_path):
    nodes = [constant("big", np.float32(300)), node("Mul", ["x", "big"], ["a"]), node("Sin", ["a"], ["y"])]
    network = stored(tmp_path, nodes, {"x": (4000,)})
    assert [passes(network, lambda y, off=off: y + off) for off in (0.004, 0.3)] == [True, False]
    assert not passes(replace(network, tolerance=0.001), lambda y: y + 0.004)


@pytest.mark.parametrize("dequantised", [False, True])
def test_a_quantised_output_gets_its_step(tmp_path, dequantised):
    nodes = [constant("scale", np.float32(0.5)), constant("zero", np.int8(0))]
    nodes += [node("Add", ["x", "w"], ["a"]), node("Round", ["a"], ["b"])]  # which no nudge moves
    nodes += [node("QuantizeLinear", ["b", "scale", "zero"], ["q"])]
    nodes += [node("DequantizeLinear", ["q", "scale", "zero"], ["d"]), node("Flatten", ["d"], ["y"])] * dequantised
    network, step = (
        stored(tmp_path, nodes, {"x": (1, 8)}, {"w": (8,)}, "f4" if dequantised else "i1"),
        1 - dequantised / 2,
    )
    assert [passes(network, lambda y, n=steps: y + y.dtype.type(n * step)) for steps in (1, 2)] == [True, False]


@pytest.mark.parametrize(
    ("operator", "dtype", "found", "right"),
    [
        (node("ArgMax", ["scores"], ["y"], axis=1, keepdims=0), "i8", [2], True),
        (node("ArgMax", ["scores"], ["y"], axis=1, keepdims=0), "i8", [3], False),
        (node("ArgMax", ["scores"], ["y"], axis=1, keepdims=0), "i8", [-2], False),
        (node("TopK", ["scores", "two"], ["y", "places"]), "i8", [[2, 1]], True),
        (node("TopK", ["scores", "two"], ["y", "places"]), "i8", [[1, 3]], False),
        (node("Greater", ["scores", "limit"], ["y"]), "?", [[False, False, True, False]], True),
        (node("Greater", ["scores", "limit"], ["y"]), "?", [[False, True, False, True]], False),
    ],
)
def test_an_integer_may_differ_only_where_a_tie_decides_it(tmp_path, operator, dtype, found, right):
    nodes = [constant("scores", np.array([[1, 5.00001, 5, 4.9]], "f4")), constant("limit", np.float32(5))]
    nodes += [constant("two", np.array([2])), operator, node("Identity", operator.output[-1:], ["result"])]
    assert passes(stored(tmp_path, nodes, {"x": (1,)}, dtype=dtype), lambda _: np.array(found, dtype)) == right


def test_an_error_that_each_element_of_a_quantised_output_may_have_is_too_much_for_all(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # where an old ONNX Runtime's quantiser leaves a file
    (network,) = store_networks(["m"], [static(convolution())], {}, tmp_path)
    reference = reference_of(network, 0)
    right = [[each.values for each in outputs] for outputs in reference.expected]
    moved = [[each.values + 0.9 * each.allowed for each in outputs] for outputs in reference.expected]
    assert reference.assess(right).fault is None
    assert "on average" in reference.assess(moved).fault


def test_an_input_of_bytes_is_also_tried_on_their_whole_range(tmp_path):
    model = onnx.load_from_string(onnx_model([node("Cast", ["x"], ["y"], to=TensorProto.FLOAT)], {"x": (4000,)}))
    model.graph.input[0].type.tensor_type.elem_type = TensorProto.UINT8
    (network,) = store_networks(["pixels"], [model.SerializeToString()], {}, tmp_path)
    assert {int(each["x"].max()) for each in reference_of(network, 0).inputs} == {1, 255}


def detector(folder, threshold):
    nodes = [constant("limit", np.float32(threshold)), node("Sub", ["x", "limit"], ["a"]), node("Relu", ["a"], ["y"])]
    return stored(folder, nodes, {"x": (64,)})


def test_a_detector_that_finds_nothing_in_noise_is_tried_on_pixels_or_else_called_weak(tmp_path):
    assert try_reference(detector(tmp_path, 100), 0) == []
    assert not passes(detector(tmp_path, 100), np.zeros_like)

    blind = detector(tmp_path, 1000)
    assert try_reference(blind, 0) == ["y"]
    assert weak_check(["y"], has_samples=False).endswith("give real data with --input")
    save_arrays(tmp_path / "real.npz", {"x": np.linspace(0, 2000, 64, dtype="f4")})
    assert try_reference(replace(blind, samples=str(tmp_path / "real.npz")), 0) == []


def test_a_library_must_be_right_on_every_input(tmp_path):
    reference = reference_of(detector(tmp_path, 0), 0)
    right = [[each.values] for (each,) in reference.expected]
    assert (len(right), reference.assess(right).fault) == (3, None)
    assert reference.assess([right[0]] * 3).fault


def test_the_reference_is_made_of_numbers_or_the_model_is_refused(tmp_path):
    inputs, (output,) = first_case(stored(tmp_path, [node("Log", ["x"], ["y"])], {"x": (64,)}), 0)
    np.testing.assert_allclose(output, np.log(inputs["x"]), atol=1e-5, equal_nan=False)
    nodes = [node("Abs", ["x"], ["a"]), node("Neg", ["a"], ["b"]), node("Log", ["b"], ["y"])]
    with pytest.raises(InputError, match="no finite output"):
        first_case(stored(tmp_path, nodes, {"x": (64,)}), 0)


def test_onnx_runtime_may_fold_the_weights_that_a_model_lists_as_inputs(tmp_path):
    model = onnx.load_from_string(onnx_model([node("Add", ["x", "w"], ["y"])], {"x": (4,)}, {"w": (4,)}))
    model.graph.input.append(helper.make_tensor_value_info("w", TensorProto.FLOAT, (4,)))
    (network,) = store_networks(["listed"], [model.SerializeToString()], {}, tmp_path)
    sessions = (onnxruntime.InferenceSession(each) for each in (model.SerializeToString(), network.path))
    assert [len(session.get_overridable_initializers()) for session in sessions] == [1, 0]
