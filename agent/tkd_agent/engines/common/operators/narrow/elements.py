"""Reads the elements of narrow tensors, in tensor expressions."""

from __future__ import annotations

from functools import reduce
from typing import Any, Sequence

from tkd_agent.engines.common.dialect import dtype_of, tir


def widened(element: Any, size: int) -> Any:
    """Returns the bits of an element of so many bytes, as the low ones of a word."""
    return element.astype(f"uint{8 * size}").astype("int32")


def joined(parts: Sequence[Any], size: int) -> Any:
    """Returns the word of some elements of so many bytes, which have been widened with zeros."""
    return reduce(tir.bitwise_or, (part << (8 * size * place) for place, part in enumerate(parts)))


def type_of(tensor: Any) -> str:
    """Returns the type of a tensor's elements."""
    return dtype_of(tensor(*[0] * len(tensor.shape)))


def broadcast(tensor: Any, at: Sequence[Any]) -> Any:
    """Axes are matched from the last. One that the tensor has only one place along is not followed."""
    sizes = list(map(int, tensor.shape))
    indices = [*[0] * len(sizes), *at][len(at) :]
    return tensor(*(index if size > 1 else 0 for size, index in zip(sizes, indices)))


def as_float(element: Any) -> Any:
    """Returns the number that an element holds. A uint16 holds a bfloat16."""
    if dtype_of(element) == "uint16":
        return tir.reinterpret("float32", element.astype("int32") << 16)
    return element.astype("int32").astype("float32") if "int" in dtype_of(element) else element
