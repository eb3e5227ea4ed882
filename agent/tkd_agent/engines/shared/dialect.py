"""The few names that differ between TVM 0.19 and today's, among those that shared code needs."""

from __future__ import annotations

import ctypes
import importlib
from functools import partial
from typing import Any, Callable, Sequence

import numpy as np
import tvm

_IS_OLD = hasattr(tvm, "tir")
_TENSOR = 7  # the type code of a DLTensor, in both calling conventions

tir = tvm.tir if _IS_OLD else tvm.tirx
cc = importlib.import_module("tvm.contrib.cc" if _IS_OLD else "tvm.support.cc")


def dtype_of(expression: Any) -> str:
    return str(expression.dtype if _IS_OLD else expression.ty.dtype)


def to_device(array: np.ndarray, device: Any) -> Any:
    return (tvm.nd.array if _IS_OLD else tvm.runtime.tensor)(array, device)


def direct_call(library: ctypes.CDLL, name: str, tensors: Sequence[int]) -> Callable[[], int]:
    """A kernel's symbol, on the DLTensors at those addresses. It returns 0 if it succeeds."""
    count, words = len(tensors), ctypes.c_int64
    if _IS_OLD:
        given = (words * count)(*tensors), (ctypes.c_int * count)(*[_TENSOR] * count)
        return partial(library[name], *given, count, (words * 1)(), (ctypes.c_int * 1)(), None)
    values = (words * (2 * count))(*(word for tensor in tensors for word in (_TENSOR, tensor)))
    return partial(library[f"__tvm_ffi_{name}"], None, values, count, (words * 2)())
