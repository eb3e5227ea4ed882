import numpy as np
import onnx
import pytest
import torch

from tkd_agent.predictor import Predictor
from tkd_core.errors import TkdError
from tkd_core.records.logs import read_logs
from tkd_export import export_bundle
from tkd_host.learning.architectures import TEACHERS, teacher_architecture
from tkd_host.learning.storage import digest, load_model, to_bundle
from tkd_host.learning.transfer import new_model


@pytest.mark.parametrize(
    ("arch", "kind", "features"),
    [*((arch, "cpu", None) for arch in TEACHERS), *((arch, "gpu", "tiles") for arch in TEACHERS)],
)
def test_a_bundle_scores_as_torch_does_at_any_batch_size(records, made_up_gpus, arch, kind, features):
    model = new_model(teacher_architecture(arch, kind, features), kind, seed=0)
    records = records if kind == "cpu" else read_logs([made_up_gpus / "wide"]).records
    content = to_bundle(model)
    graph = onnx.load_model_from_string(content)
    assert (graph.ir_version, [opset.version for opset in graph.opset_import]) == (7, [13])
    onnx.checker.check_model(graph)

    predictor, device = Predictor(content), records[0].device
    for count in (0, 1, 300):
        schedules = [record.schedule for record in records[:count]]
        expected = model.score(model.info.featurize(schedules, device)) if count else []
        np.testing.assert_allclose(predictor.score(schedules, device), expected, atol=1e-4)
    assert digest(load_model(content, "bundle")) == digest(model)


def test_export_fails_if_onnx_runtime_disagrees():
    class TracesWrongly(torch.nn.Module):
        def forward(self, features):
            return features.sum((1, 2)) * float(features.max() + features.sum())  # a trace freezes the factor

    with pytest.raises(TkdError, match="does not reproduce"):
        export_bundle(TracesWrongly(), new_model(TEACHERS["tiles"], "cpu", seed=0).info)
