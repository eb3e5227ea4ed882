"""The models of the table: well-known networks, and small ones that are each unusual in one way."""

from __future__ import annotations

import warnings
from functools import partial
from pathlib import Path
from typing import Any, Callable, Dict, List, Mapping, Optional, Sequence

import numpy as np
import onnx
from onnx import helper, numpy_helper

Writer = Callable[[Path], Optional[List[str]]]  # returns the options that the model needs

_LIGHT = Path(onnx.__file__).parent / "backend/test/data/light"
_node = helper.make_node


def _copy(source: Path, path: Path) -> None:
    path.write_bytes(source.read_bytes())


def _from_transformers(repository: str, path: Path) -> None:
    import torch
    from transformers import AutoModelForImageClassification

    model = AutoModelForImageClassification.from_pretrained(repository).eval()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(model, (torch.zeros(1, 3, 224, 224),), path, dynamo=False, opset_version=17)


def _minilm(path: Path) -> List[str]:
    from huggingface_hub import hf_hub_download

    _copy(Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")), path)
    return ["--shape", "1x128"]


def _model(
    nodes: Sequence[Any],
    inputs: Mapping[str, Sequence[Any]],
    weights: Mapping[str, Any],
    outputs: Sequence[str] = ("y",),
    opset: int = 13,
    dtype: str = "float32",
) -> Any:
    """A weight is its value, or a tuple that gives the shape of a seeded one. Inputs named `ids` are integers."""
    rng, kind = np.random.default_rng(0), helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    values = {
        name: rng.normal(0, 0.1, value).astype(dtype) if isinstance(value, tuple) else np.array(value)
        for name, value in weights.items()
    }
    graph = helper.make_graph(
        nodes,
        "unusual",
        [
            helper.make_tensor_value_info(n, onnx.TensorProto.INT64 if n == "ids" else kind, s)
            for n, s in inputs.items()
        ],
        [helper.make_tensor_value_info(name, kind, None) for name in outputs],
        [numpy_helper.from_array(value, name) for name, value in values.items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=8)


def _convolutions(batch: Any = 1, **options: Any) -> Any:
    nodes = [
        _node("Conv", ["x", "first", "bias"], ["a"], kernel_shape=[3, 3], pads=[1] * 4),
        _node("Relu", ["a"], ["b"]),
        _node("Conv", ["b", "second"], ["y"], kernel_shape=[1, 1]),
    ]
    weights = {"first": (48, 16, 3, 3), "bias": (48,), "second": (32, 48, 1, 1)}
    return _model(nodes, {"x": (batch, 16, 40, 40)}, weights, **options)


def _several(path: Path) -> None:
    nodes = [
        _node("MatMul", ["left/in:0", "w"], ["a"]),
        _node("Add", ["a", "right in"], ["sum"]),
        _node("Softmax", ["sum"], ["shares"]),
    ]
    onnx.save(_model(nodes, {"left/in:0": (64, 96), "right in": (64, 80)}, {"w": (96, 80)}, ["sum", "shares"]), path)


def _integers(path: Path) -> List[str]:
    nodes = [_node("Gather", ["table", "ids"], ["a"]), _node("MatMul", ["a", "w"], ["y"])]
    onnx.save(_model(nodes, {"ids": ("batch", "tokens")}, {"table": (1000, 96), "w": (96, 160)}), path)
    np.save(path.with_name("ids.npy"), np.random.default_rng(0).integers(1000, size=(2, 50)))
    return ["--input", "ids=ids.npy"]


def _symbolic(options: List[str], path: Path) -> List[str]:
    onnx.save(_convolutions("batch"), path)
    return options


def _with_weights_as_inputs(model: Any) -> Any:
    model.graph.input.extend(
        helper.make_tensor_value_info(w.name, w.data_type, w.dims) for w in model.graph.initializer
    )
    return model


def _opset_6(path: Path) -> None:
    model = _with_weights_as_inputs(_convolutions(opset=6))
    model.ir_version = 3
    onnx.save(model, path)


def _opset_21(path: Path) -> None:
    nodes = [
        _node("Conv", ["x", "w"], ["a"], pads=[1] * 4),
        _node("GroupNormalization", ["a", "scale", "bias"], ["b"], num_groups=8),
        _node("Gelu", ["b"], ["c"], approximate="tanh"),
        _node("ReduceMean", ["c", "axes"], ["y"]),
    ]
    weights = {"w": (32, 16, 3, 3), "scale": (32,), "bias": (32,), "axes": [2, 3]}
    onnx.save(_model(nodes, {"x": (1, 16, 40, 40)}, weights, opset=21), path)


def _one(operator: str, path: Path) -> None:
    nodes = [_node(operator, ["x"], ["a"]), _node("Cast", ["a"], ["y"], to=onnx.TensorProto.FLOAT)]
    onnx.save(_model(nodes, {"x": (8, 8)}, {}), path)


MODELS: Dict[str, Writer] = {
    **{f"`{file.stem}`": partial(_copy, file) for file in sorted(_LIGHT.glob("*.onnx"))},
    "ResNet-50": partial(_from_transformers, "microsoft/resnet-50"),
    "ViT-Base": partial(_from_transformers, "google/vit-base-patch16-224"),
    "all-MiniLM-L6-v2": _minilm,
    "Two inputs and two outputs": _several,
    "Integer input": _integers,
    "Symbolic batch": partial(_symbolic, ["--shape", "batch=2"]),
    "Initializers as inputs": lambda path: onnx.save(_with_weights_as_inputs(_convolutions()), path),
    "External weights": lambda path: onnx.save(_convolutions(), path, save_as_external_data=True, location="weights"),
    "float16": lambda path: onnx.save(_convolutions(dtype="float16"), path),
    "Opset 6": _opset_6,
    "Opset 21": _opset_21,
    "Nothing to tune": partial(_one, "Relu"),
    "Symbolic batch, not sized": partial(_symbolic, []),
    "An operator that TKD lacks": partial(_one, "Det"),
    "A size that depends on data": partial(_one, "NonZero"),
}
