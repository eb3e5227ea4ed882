"""One ONNX file that holds a cost model, what it says about itself, and a check vector."""

from __future__ import annotations

import io
import warnings
from typing import Dict, Tuple

import numpy as np
import onnx
import torch
from google.protobuf.message import DecodeError
from msgspec.structs import replace

from tkd_core.costmodel import bundle
from tkd_core.costmodel.bundle import CheckVector, ModelInfo
from tkd_core.costmodel.comparison import StudentComparison
from tkd_core.errors import InputError, TkdError
from tkd_core.system.sessions import open_session

_CHECKED, _CARRIED = 33, 2  # programs that the export is checked on, and that the bundle carries


def export_bundle(model: torch.nn.Module, info: ModelInfo) -> bytes:
    """Make a model's bundle. It fails unless ONNX Runtime gives torch's scores, at other batch sizes too."""
    features = _probe_features(info)
    with torch.no_grad():
        expected = model(torch.from_numpy(features)).numpy()
    graph = trace_to_onnx(model, torch.from_numpy(features[:3]))
    graph.ir_version = bundle.IR_VERSION
    check = CheckVector(features[:_CARRIED].tolist(), expected[:_CARRIED].tolist())
    onnx.helper.set_model_props(graph, dict(bundle.write_info(replace(info, check=check))))
    content = graph.SerializeToString()

    session = open_session(content, threads=1, spin=False)
    for count in (1, _CHECKED):
        (found,) = session.run([bundle.OUTPUT], {bundle.INPUT: features[:count]})
        if not bundle.scores_agree(found, expected[:count]):
            raise TkdError("ONNX Runtime does not reproduce the model's scores, so it is not exported; train it again")
    return content


def with_comparison(content: bytes, comparison: StudentComparison) -> bytes:
    """Write a comparison into a bundle's description, which is far quicker than exporting it again."""
    model = onnx.load_model_from_string(content)
    info = replace(_read_info(model, "the student"), comparison=comparison)
    onnx.helper.set_model_props(model, dict(bundle.write_info(info)))
    return model.SerializeToString()


def _read_info(model: onnx.ModelProto, name: str) -> ModelInfo:
    return bundle.read_info({entry.key: entry.value for entry in model.metadata_props}, name)


def read_bundle(content: bytes, name: str) -> Tuple[ModelInfo, Dict[str, torch.Tensor]]:
    """Return a bundle's description, and its weights by their names in torch."""
    try:
        model = onnx.load_model_from_string(content)
        info = _read_info(model, name)
        stored = [weight for weight in model.graph.initializer if weight.data_location != weight.EXTERNAL]
        weights = {weight.name: torch.tensor(onnx.numpy_helper.to_array(weight)) for weight in stored}
    except (DecodeError, KeyError, TypeError, ValueError):
        raise InputError(f"{name} is not a TKD cost model; make one with `tkd train`") from None
    for node in model.graph.node:  # the exporter stores equal weights once
        if node.op_type == "Identity" and len(node.input) == len(node.output) == 1 and node.input[0] in weights:
            weights[node.output[0]] = weights[node.input[0]]
    return info, weights


def _probe_features(info: ModelInfo) -> np.ndarray:
    """Make up programs of several lengths, in numbers that JSON writes briefly and exactly."""
    rng = np.random.default_rng(0)
    rows, columns = info.input_shape
    features = rng.integers(-2, 5, (_CHECKED, rows, columns)) / 4
    present = np.arange(rows) < rng.integers(1, rows + 1, (_CHECKED, 1))
    return (features * present[..., None]).astype(np.float32)


def trace_to_onnx(model: torch.nn.Module, example: torch.Tensor) -> onnx.ModelProto:
    """Trace a model on an example, into a graph that takes any number of programs."""
    file = io.BytesIO()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # this exporter is deprecated, and the only one that writes opset 13
        torch.onnx.export(
            model,
            (example,),
            file,  # type: ignore[arg-type]
            dynamo=False,
            opset_version=bundle.OPSET,
            do_constant_folding=False,  # keeps the weights' names, so that a host can go on training a bundle
            input_names=[bundle.INPUT],
            output_names=[bundle.OUTPUT],
            dynamic_axes={bundle.INPUT: {0: "programs"}, bundle.OUTPUT: {0: "programs"}},
        )
    return onnx.load_model_from_string(file.getvalue())
