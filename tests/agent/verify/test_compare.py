import numpy as np
import pytest
from onnx import helper

from samples import onnx_model
from tkd_agent.jobs.preparing import store_networks
from tkd_agent.verify.compare import compare_outputs, run_reference
from tkd_core.errors import InputError


@pytest.mark.parametrize(
    ("found", "verdict"),
    [
        ([10.0, 1.001], (pytest.approx(0.001), True)),
        ([10.0, 1.1], (pytest.approx(0.1), False)),
        ([10.0, np.nan], (None, False)),
        ([10.0], (None, False)),
    ],
)
def test_outputs_are_judged_against_the_reference(found, verdict):
    assert compare_outputs([np.array(found)], [np.array([10.0, 1.0])]) == verdict


def test_half_precision_has_a_wider_tolerance():
    assert [compare_outputs([np.array([10.05], t)], [np.array([10], t)])[1] for t in ("f2", "f4")] == [True, False]


def logarithms(count, folder):
    nodes = [helper.make_node("Log", [f"x{n}"], [f"x{n + 1}"]) for n in range(count)]
    return store_networks(["log"], [onnx_model(nodes, {"x0": (64,)})], {}, folder)[0]


def test_the_reference_is_made_of_numbers_or_the_model_is_refused(tmp_path):
    inputs, _, (output,) = run_reference(logarithms(1, tmp_path), 1, 0)
    np.testing.assert_allclose(output, np.log(inputs["x0"]), atol=1e-5, equal_nan=False)
    with pytest.raises(InputError, match="no finite output"):
        run_reference(logarithms(2, tmp_path), 1, 0)
