"""exp, sigmoid, tanh and erf of float32 vectors, to about five digits. LLVM would call the C library for each lane.

They are put in after unrolling, so that a task's description and its key still say `exp`. LLVM shares the
repeated terms; TVM 0.19's debug information cannot describe a vector that a Let binds.
"""

from __future__ import annotations

import math
from typing import Any

from tkd_agent.engines.common.dialect import PREFIX, dtype_of, tir

# These were fitted for the least largest relative error, which is under 1e-7. Each has its lowest power first.
_EXP = [1, 0.999999707, 0.499991483, 0.166676376, 0.0418980979, 0.00829028368]  # for |x| up to log(2) / 2
_ERF_ABOVE = [1.12837915, 0.190406593, 0.0527487573, 0.00376562743, 0.000284883733, 2.05009562e-06]  # in x * x
_ERF_BELOW = [1, 0.50207619, 0.11410918, 0.0149692367, 0.00116253953, 3.80918566e-05]
_ERF_END = 3.92  # from where erf is 1 in float32
_EXP_START, _EXP_END = -87.5, 89.0  # which give 0 and infinity
_SMALL = 0.04  # below it tanh uses its series, since 1 - y loses the digits of a small result


def _like(x: Any, value: float) -> Any:
    scalar, _, lanes = dtype_of(x).partition("x")
    return tir.Broadcast(tir.const(value, scalar), int(lanes)) if lanes else tir.const(value, scalar)


def _polynomial(x: Any, coefficients: Any) -> Any:
    result = _like(x, coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        result = result * x + _like(x, coefficient)
    return result


def exp(x: Any) -> Any:
    """Computes 2^(n - 1) times 2 exp(r). The power is written straight into an exponent, which 2^128 would not fit."""
    x = tir.Select(x < _like(x, _EXP_START), _like(x, _EXP_START), x)  # a NaN stays, as it might not in min and max
    x = tir.Select(x > _like(x, _EXP_END), _like(x, _EXP_END), x)
    n = tir.floor(x * _like(x, 1 / math.log(2)) + _like(x, 0.5))
    whole = tir.Cast(dtype_of(x).replace("float", "int"), n)
    power = tir.reinterpret(dtype_of(x), (whole + _like(whole, 126)) << _like(whole, 23))
    return _polynomial(x + n * _like(x, -math.log(2)), [2 * each for each in _EXP]) * power


def sigmoid(x: Any) -> Any:
    return _like(x, 1) / (_like(x, 1) + exp(-x))


def tanh(x: Any) -> Any:
    large = _like(x, 1) - _like(x, 2) / (exp(x * _like(x, 2)) + _like(x, 1))
    return tir.Select(tir.abs(x) < _like(x, _SMALL), x * _polynomial(x * x, [1, -1 / 3]), large)


def erf(x: Any) -> Any:
    """This one takes a scalar, since it is put in before the loops become vectors."""
    one, ratio = _like(x, 1), x * _polynomial(x * x, _ERF_ABOVE) / _polynomial(x * x, _ERF_BELOW)
    return tir.Select(x > _like(x, _ERF_END), one, tir.Select(x < _like(x, -_ERF_END), -one, ratio))


# What replaces each of TVM's intrinsics. TVM would not vectorise a loop that still called erf.
BEFORE_VECTORS = {f"{PREFIX}.erf": erf}
AFTER_VECTORS = {f"{PREFIX}.exp": exp, f"{PREFIX}.sigmoid": sigmoid, f"{PREFIX}.tanh": tanh}
