"""Constants pass between NumPy and TVM with no copy if they are large, and lie in files while TVM holds them."""

from __future__ import annotations

from contextlib import contextmanager
from pathlib import Path
from typing import Any, Iterator
from unittest.mock import patch

import numpy as np

from tkd_agent.engines.common.dialect import borrow_tensor, copy_tensor
from tkd_agent.frontend.weights import LARGE_BYTES, map_weight, spill

_BORROWED = "float32", "float16"
_ALIGNMENT = 64  # that TVM asks of a tensor


def as_array(tensor: Any) -> np.ndarray:
    """Returns a TVM tensor's values, which must not be changed."""
    return np.from_dlpack(tensor) if is_large(tensor) else np.asarray(tensor.numpy())


def as_tensor(values: np.ndarray) -> Any:
    """Returns a TVM tensor with these values. A large one stays where it is if TVM can read it there."""
    if not is_large(values):
        return copy_tensor(np.asarray(values, order="C"))
    in_place = values.flags.c_contiguous and values.flags.writeable and values.ctypes.data % _ALIGNMENT == 0
    return borrow_tensor(values if in_place and not values.flags.owndata else spill(values))


def is_large(tensor: Any) -> bool:
    """Says whether an array, or a TVM tensor, is worth keeping in a file."""
    dtype = str(tensor.dtype)
    return dtype in _BORROWED and int(np.prod(tensor.shape)) * np.dtype(dtype).itemsize >= LARGE_BYTES


@contextmanager
def mapping_weights(importer: type, folder: Path) -> Iterator[None]:
    """Has TVM's ONNX importer map the external weights of a model in `folder`, which it would otherwise copy twice."""
    stock = importer._parse_array  # type: ignore[attr-defined]

    def parse_array(self: Any, tensor: Any) -> Any:
        return as_tensor(map_weight(tensor, folder)) if tensor.external_data else stock(self, tensor)

    with patch.object(importer, "_parse_array", parse_array):
        yield
