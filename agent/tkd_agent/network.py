"""The user's ONNX model: checked, with every input's size settled, before any slow work starts."""

from __future__ import annotations

import hashlib
import math
import os
from pathlib import Path
from typing import Dict, Optional, Tuple

import numpy as np
from msgspec import Struct

from tkd_core.device import Device
from tkd_core.errors import InputError, gist
from tkd_core.jobs import Shapes

Inputs = Dict[str, Tuple[str, Tuple[int, ...]]]  # element type and shape, by name


class Network(Struct, frozen=True):
    name: str
    path: str
    inputs: Inputs
    dtype: Optional[str] = None  # that it is converted to

    def kept(self, device: Device, suffix: str) -> Path:
        """Where something that was slow to make for this device lies, for a run that resumes."""
        made_for = device.target + (self.dtype or "")
        return Path(f"{self.path}.{hashlib.sha256(made_for.encode()).hexdigest()[:8]}.{suffix}")


def read_inputs(name: str, content: bytes, shapes: Shapes) -> Inputs:
    import onnx
    from google.protobuf.message import DecodeError

    try:
        graph = onnx.load_model_from_string(content).graph
    except DecodeError:
        graph = onnx.GraphProto()
    if not graph.output:
        raise InputError(f"{name} is not an ONNX model; export the network to ONNX and give that file")
    if any(weight.data_location == onnx.TensorProto.EXTERNAL for weight in graph.initializer):
        raise InputError(
            f"{name} keeps its weights in other files; save it as one, with onnx.save(onnx.load(...), ...)"
        )

    weights = {weight.name for weight in graph.initializer}
    inputs = {}
    for value in graph.input:
        if value.name in weights:
            continue
        tensor = value.type.tensor_type
        try:
            dtype = np.dtype(onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)).name
        except KeyError as error:
            raise InputError(f"input {value.name!r} is not a tensor ({gist(error)}); export it as one") from None
        declared = [d.dim_value if d.dim_value > 0 else d.dim_param or "?" for d in tensor.shape.dim]
        inputs[value.name] = dtype, _settle(value.name, declared if tensor.HasField("shape") else None, shapes)
    needed = sum(math.prod(shape) * np.dtype(dtype).itemsize for dtype, shape in inputs.values())
    if needed > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
        raise InputError(
            f"the inputs of {name} take {needed >> 30} GiB, more than the agent has; give a smaller --shape"
        )
    return inputs


def _settle(name: str, declared: object, shapes: Shapes) -> Tuple[int, ...]:
    given = shapes.get(name)
    if not isinstance(declared, list):
        if given is None:
            raise InputError(f"input {name!r} has no shape; give one, such as --shape {name}=1,3,224,224")
        return given
    pattern = ",".join(str(size) if isinstance(size, int) else f"<{size}>" for size in declared)
    if given is None:
        unknown = [size for size in declared if isinstance(size, str)]
        if unknown:
            raise InputError(f"dimension {unknown[0]!r} of input {name!r} has no size; add --shape {name}={pattern}")
        return tuple(declared)
    if len(given) != len(declared) or any(isinstance(d, int) and d != g for d, g in zip(declared, given)):
        raise InputError(f"--shape {name}={','.join(map(str, given))} does not fit the model; use {name}={pattern}")
    return given


def sample_inputs(inputs: Inputs, seed: int) -> Dict[str, np.ndarray]:
    """Seeded data. Integers are 0 or 1, which suits indices, masks and token types alike."""
    rng = np.random.default_rng(seed)
    return {
        name: np.asarray(rng.normal(size=shape) if "float" in dtype else rng.integers(2, size=shape), dtype)
        for name, (dtype, shape) in inputs.items()
    }
