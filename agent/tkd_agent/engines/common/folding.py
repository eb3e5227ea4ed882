"""Folds the usual operators on constants in NumPy. Either TVM would compile a kernel for each, to run it once."""

from __future__ import annotations

from typing import Callable, Dict, List, Optional, Sequence

import numpy as np

_ARITHMETIC: Dict[str, Callable[..., np.ndarray]] = {
    "add": np.add, "subtract": np.subtract, "multiply": np.multiply, "divide": np.divide,
    "negative": np.negative, "sqrt": np.sqrt, "rsqrt": lambda x: 1 / np.sqrt(x),
}  # fmt: skip
_RESHAPES, _CASTS = ("reshape", "expand_dims", "squeeze"), ("cast", "astype")
TRANSPOSE = "transpose"
FOLDED = {*_ARITHMETIC, *_RESHAPES, *_CASTS, TRANSPOSE}  # the operators' names, in either engine


def folded(
    operator: str, values: List[np.ndarray], dtype: str, shape: Sequence[int], axes: Optional[Sequence[int]] = None
) -> Optional[np.ndarray]:
    """Returns the result, which has that type and shape, or None to leave it to TVM. `axes` are a transpose's.

    Arithmetic on integers is left, since NumPy rounds it otherwise.
    """
    of_floats = values[0].dtype.kind == "f"
    with np.errstate(all="ignore"):
        if operator in _ARITHMETIC and of_floats:
            return np.asarray(_ARITHMETIC[operator](*values), dtype)
        if operator in _CASTS and of_floats and dtype in ("float16", "float32"):
            return values[0].astype(dtype)
    if operator in _RESHAPES:
        return values[0].reshape(shape)
    return values[0].transpose(axes or None) if operator == TRANSPOSE else None
