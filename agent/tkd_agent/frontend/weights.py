"""Large weights stay in files, and are mapped. So processes share them, and the system can drop them when it must."""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import IO, Any

import numpy as np

LARGE_BYTES = 64 << 10  # a smaller tensor stays in the model, where shape inference can read it

_ALIGNMENT = 4096
_SLAB = 1 << 20  # elements that are copied at once


def move_out(model: Any, path: Path) -> int:
    """Moves a model's large float weights to the file `path`, as ONNX's external data, and returns its size."""
    from onnx import TensorProto, numpy_helper

    constants = [node for node in model.graph.node if node.op_type == "Constant" and len(node.output) == 1]
    for node in constants:
        if node.attribute and node.attribute[0].t.ByteSize() >= LARGE_BYTES:  # importers map only initializers
            model.graph.initializer.append(node.attribute[0].t)
            model.graph.initializer[-1].name = node.output[0]
            model.graph.node.remove(node)
    with path.open("wb") as file:
        for weight in model.graph.initializer:
            if weight.external_data or weight.data_type not in (TensorProto.FLOAT, TensorProto.FLOAT16):
                continue
            content = weight.raw_data or numpy_helper.to_array(weight).tobytes()
            if len(content) >= LARGE_BYTES:
                offset = file.seek(-file.tell() % _ALIGNMENT, 1)
                file.write(content)
                for field in ("raw_data", "float_data", "int32_data"):
                    weight.ClearField(field)
                weight.data_location = TensorProto.EXTERNAL
                for key, value in {"location": path.name, "offset": offset, "length": len(content)}.items():
                    weight.external_data.add(key=key, value=str(value))
        return file.tell()


def map_weight(tensor: Any, folder: Path) -> np.ndarray:
    """Maps an external tensor of a model that TKD wrote in `folder`."""
    from onnx import helper

    place = {entry.key: entry.value for entry in tensor.external_data}
    dtype, offset = helper.tensor_dtype_to_np_dtype(tensor.data_type), int(place.get("offset", 0))
    return _mapped(folder / place["location"], dtype, offset, tuple(tensor.dims))


def spill(values: np.ndarray) -> np.ndarray:
    """Returns a contiguous copy of an array that lies in a temporary file, and takes no memory until it is read."""
    with tempfile.TemporaryFile() as file:
        write_array(file, values)
        file.flush()
        return _mapped(file, values.dtype, 0, values.shape)


def write_array(file: IO[bytes], values: np.ndarray) -> None:
    """Writes the elements in C's order. A transposed view is copied a slab at a time, and never whole."""
    if values.flags.c_contiguous or values.size <= _SLAB:
        file.write(np.ascontiguousarray(values).reshape(-1).view(np.uint8).data)
    elif (rows := _SLAB * len(values) // values.size) > 1:
        for start in range(0, len(values), rows):
            write_array(file, values[start : start + rows])
    else:
        for row in values:
            write_array(file, row)


def _mapped(file: Any, dtype: Any, offset: int, shape: Any) -> np.ndarray:
    """The map is copy-on-write, because DLPack, through which TVM borrows an array, takes none that is read-only."""
    return np.asarray(np.memmap(file, dtype, "c", offset, shape))
