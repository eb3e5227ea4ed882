import io
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from samples import onnx_model
from tkd_agent.frontend import weights
from tkd_agent.jobs.preparing import store_networks
from tkd_agent.verify.compare import first_case


def test_large_weights_leave_the_model_in_whatever_form_they_came(tmp_path):
    values = np.random.default_rng(0).random((3, 200, 100), "f4")
    nodes = [helper.make_node("Constant", [], ["c"], value=numpy_helper.from_array(values[0]))]
    nodes += [helper.make_node("Sum", ["x", "c", "raw", "listed", "small"], ["y"])]
    model = onnx.load_from_string(onnx_model(nodes, {"x": (200, 100)}))
    model.graph.initializer.append(numpy_helper.from_array(values[1], "raw"))
    model.graph.initializer.append(helper.make_tensor("listed", TensorProto.FLOAT, (200, 100), values[2].ravel()))
    model.graph.initializer.append(numpy_helper.from_array(np.float32(1), "small"))
    (network,) = store_networks(["large"], [model.SerializeToString()], {}, tmp_path)

    assert Path(network.path).stat().st_size < 1000 < values.nbytes <= network.weight_bytes
    outside = {each.name: each for each in network.graph().graph.initializer if each.external_data}
    assert np.array_equal([weights.map_weight(outside[name], tmp_path) for name in ("c", "raw", "listed")], values)
    inputs, (output,) = first_case(network, 0)
    np.testing.assert_allclose(output, inputs["x"] + values.sum(axis=0) + 1, atol=1e-5)


@pytest.mark.parametrize("axes", [(0, 1, 2), (2, 0, 1), (1, 2, 0)])
def test_a_view_is_written_in_its_own_order_a_slab_at_a_time(monkeypatch, axes):
    monkeypatch.setattr(weights, "_SLAB", 25)
    view, file = np.arange(2 * 9 * 5, dtype="f4").reshape(2, 9, 5).transpose(axes), io.BytesIO()
    weights.write_array(file, view)
    assert file.getvalue() == view.tobytes()
    assert np.array_equal(weights.spill(view), view)
