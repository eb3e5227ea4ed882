"""exp, sigmoid, tanh and erf of float32 vectors, to about five digits. LLVM would call the C library for each lane.

They are put in after unrolling, so that a task's description and its key still say `exp`. LLVM shares the
repeated terms; TVM 0.19's debug information cannot describe a vector that a Let binds.
"""

from __future__ import annotations

import math
from typing import Any

from tkd_agent.engines.common.dialect import PREFIX, dtype_of, tir

_EXP = [1 / math.factorial(power) for power in range(8)]
_ERF_SCALE, _ERF = 0.3275911, [0, 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429]  # A&S 7.1.26
_SMALL = 0.04  # below it tanh and erf use their series, since 1 - y loses the digits of a small result


def _like(x: Any, value: float) -> Any:
    scalar, _, lanes = dtype_of(x).partition("x")
    return tir.Broadcast(tir.const(value, scalar), int(lanes)) if lanes else tir.const(value, scalar)


def _polynomial(x: Any, coefficients: Any) -> Any:
    result = _like(x, coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        result = result * x + _like(x, coefficient)
    return result


def exp(x: Any) -> Any:
    """Computes 2^n exp(r), with 2^n written straight into a float's exponent."""
    n = tir.min(tir.floor(x * _like(x, 1 / math.log(2)) + _like(x, 0.5)), _like(x, 127))
    whole = tir.Cast(dtype_of(x).replace("float", "int"), n)
    power = tir.reinterpret(dtype_of(x), (whole + _like(whole, 127)) << _like(whole, 23))
    value = _polynomial(x - n * _like(x, math.log(2)), _EXP) * power
    usual = tir.Select(x > _like(x, -87.3), value, tir.Select(x < _like(x, 0), _like(x, 0), x))  # keeps a NaN
    return tir.Select(x > _like(x, 88.72), _like(x, math.inf), usual)


def sigmoid(x: Any) -> Any:
    return _like(x, 1) / (_like(x, 1) + exp(-x))


def tanh(x: Any) -> Any:
    large = _like(x, 1) - _like(x, 2) / (exp(x * _like(x, 2)) + _like(x, 1))
    return tir.Select(tir.abs(x) < _like(x, _SMALL), x * _polynomial(x * x, [1, -1 / 3]), large)


def erf(x: Any) -> Any:
    """This one takes a scalar, since it is put in before the loops become vectors."""
    one = _like(x, 1)
    size = one - _polynomial(one / (one + _like(x, _ERF_SCALE) * tir.abs(x)), _ERF) * tir.exp(-x * x)
    small = x * _polynomial(x * x, [2 / math.sqrt(math.pi), -2 / math.sqrt(math.pi) / 3])
    return tir.Select(tir.abs(x) < _like(x, _SMALL), small, size * tir.Select(x < _like(x, 0), -one, one))


# What replaces each of TVM's intrinsics. TVM would not vectorise a loop that still called erf.
BEFORE_VECTORS = {f"{PREFIX}.erf": erf}
AFTER_VECTORS = {f"{PREFIX}.exp": exp, f"{PREFIX}.sigmoid": sigmoid, f"{PREFIX}.tanh": tanh}
