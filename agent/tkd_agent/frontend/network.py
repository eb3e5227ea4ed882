"""The user's ONNX model: checked, with every input's size settled, before any slow work starts."""

from __future__ import annotations

import hashlib
import math
import os
from pathlib import Path
from typing import Any, Callable, Dict, List, Mapping, Optional, Tuple

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from tkd_agent.frontend.shapes import Declared
from tkd_agent.frontend.weights import move_out
from tkd_agent.graph.executable import Argument, Executable, Step
from tkd_core.errors import InputError, gist
from tkd_core.jobs.native import DEFAULT_NAME
from tkd_core.jobs.networks import external_tensors, parse_network
from tkd_core.system.files import write_file

_OLDEST_OPSET, _CONVERTED_OPSET = 7, 13  # ONNX Runtime promises nothing for an older one
_WEIGHTS_APART = 4  # the first IR version in which a weight need not be an input
_DTYPES = {
    1: "float32", 2: "uint8", 3: "int8", 4: "uint16", 5: "int16", 6: "int32", 7: "int64", 9: "bool",
    10: "float16", 11: "float64", 12: "uint32", 13: "uint64",
}  # fmt: skip

Inputs = Dict[str, Tuple[str, Tuple[int, ...]]]  # element type and shape, by name

ADDED = " #tkd"  # in the name of a tensor that a rewrite has added, after that of the model's own


def origin_of(name: str) -> str:
    """Returns the model's own tensor that a tensor was made for, which is itself unless a rewrite has added it."""
    return name.partition(ADDED)[0]


class Network(Struct, frozen=True):
    """A model that lies in the job's folder, with the size of every input settled."""

    name: str
    path: str
    inputs: Inputs
    outputs: Tuple[str, ...]
    dtype: Optional[str] = None  # that it is converted to
    sized: Tuple[str, ...] = ()  # the inputs whose shapes the model leaves open
    samples: Optional[str] = None  # a file of the user's data for some inputs
    library: str = DEFAULT_NAME  # the name of its library's files and functions
    tolerance: Optional[float] = None  # of the check, if the user gave one
    weight_bytes: int = 0  # in the file of large weights beside it
    given: Optional[str] = None  # the path of the user's model, if this one is a rewrite of it

    @property
    def is_half(self) -> bool:
        """The engines convert such a network to float16. One in bfloat16 is converted before they see it."""
        return self.dtype == "float16"

    def rewritten_at(self, path: Path) -> Network:
        return replace(self, path=str(path), given=self.given or self.path)

    def as_given(self) -> Network:
        return replace(self, path=self.given or self.path, given=None)

    def graph(self) -> Any:
        """Returns the ONNX model, in which a large weight only says where it lies."""
        import onnx

        return onnx.load(self.path, load_external_data=False)

    def executable(
        self,
        tensors: List[Argument],
        inputs: Mapping[str, int],
        outputs: List[int],
        steps: List[Step],
        weight: Callable[[int], np.ndarray],
    ) -> Executable:
        """The executable takes all of the model's inputs in their order, though TVM drops one that nothing reads."""
        tensors, numbers = list(tensors), {}
        for name, (dtype, shape) in self.inputs.items():
            numbers[name] = inputs.get(name, len(tensors))
            if name not in inputs:
                tensors.append(Argument(dtype, shape))
        if len(outputs) != len(self.outputs):
            raise ValueError(f"TVM gives {len(outputs)} outputs, and the model has {len(self.outputs)}")
        return Executable(tensors, numbers, list(zip(self.outputs, outputs)), steps, weight)


class Model:
    """A user's file, parsed and brought to a form that ONNX Runtime and TVM both read."""

    def __init__(self, name: str, content: bytes) -> None:
        self.name, self.digest = name, hashlib.sha256(content).digest()
        model = parse_network(content, name)
        if next(external_tensors(model), None) is not None:
            raise InputError(f"{name} keeps its weights in other files; send it as one, as `tkd tune` does")
        weights = {weight.name for weight in model.graph.initializer}
        inputs = [value for value in model.graph.input if value.name not in weights]
        for value in model.graph.output:
            self._dtype("output", value)
        self.outputs = tuple(value.name for value in model.graph.output)
        self._dtypes = {value.name: self._dtype("input", value) for value in inputs}
        self.declared: Declared = {value.name: _dimensions(value.type.tensor_type) for value in inputs}
        # A weight that is listed as an input could change at any run, so ONNX Runtime would not fold it as TVM does.
        del model.graph.input[:]
        model.graph.input.extend(inputs)
        model.ir_version = max(model.ir_version, _WEIGHTS_APART)
        self._model = self._plain(model)

    def write(self, path: Path) -> int:
        """Writes the model, with its large weights in a file beside it, and returns that file's size."""
        try:
            size = move_out(self._model, path.with_suffix(".weights"))
        except ValueError as error:
            raise InputError(f"{self.name} has a damaged weight ({gist(error)}); export it again") from None
        write_file(path, self._model.SerializeToString())
        return size

    def _dtype(self, role: str, value: Any) -> str:
        import onnx

        kind, number = value.type.WhichOneof("value"), value.type.tensor_type.elem_type
        if not isinstance(value.name, str):  # protobuf gives bytes
            raise InputError(f"the name of an {role} of {self.name} is not text; export it again")
        if number in _DTYPES or (role == "output" and not number and kind in (None, "tensor_type")):
            return _DTYPES.get(number, "")
        types = onnx.TensorProto.DataType
        found = types.Name(number).lower() if number and number in types.values() else kind or "no type"
        raise InputError(
            f"{role} {value.name!r} of {self.name} holds {found}, which a TVM library cannot; "
            "export the part of the model that takes and gives tensors of plain numbers"
        )

    def _plain(self, model: Any) -> Any:
        opset = next((each.version for each in model.opset_import if each.domain in ("", "ai.onnx")), _OLDEST_OPSET)
        try:
            if model.functions:  # TVM would take each for an unknown operator
                from onnx import inliner

                model = inliner.inline_local_functions(model)
            if opset < _OLDEST_OPSET:
                from onnx import version_converter

                model = version_converter.convert_version(model, _CONVERTED_OPSET)
                model.ir_version = max(model.ir_version, 7)  # in which the new constants need not be inputs
        except Exception as error:  # its C++ errors share no base class
            raise InputError(
                f"{self.name} cannot be converted from opset {opset} ({gist(error)}); "
                f"export it at opset {_CONVERTED_OPSET}, with no local functions"
            ) from None
        return model

    def inputs(self, shapes: Mapping[str, Tuple[int, ...]]) -> Inputs:
        """Returns the type and the settled shape of each input, unless they are too large for this machine."""
        inputs = {name: (dtype, shapes[name]) for name, dtype in self._dtypes.items()}
        needed = sum(math.prod(shape) * np.dtype(dtype).itemsize for dtype, shape in inputs.values())
        if needed > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
            raise InputError(
                f"the inputs of {self.name} take {needed >> 30} GiB, more than the agent has; give a smaller --shape"
            )
        return inputs


def _dimensions(tensor: Any) -> Optional[Tuple[Any, ...]]:
    if not tensor.HasField("shape"):
        return None
    return tuple(each.dim_value if each.dim_value > 0 else str(each.dim_param or "?") for each in tensor.shape.dim)
