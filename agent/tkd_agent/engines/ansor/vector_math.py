"""exp, sigmoid, tanh and erf of float32 vectors, within 2e-6. LLVM would call the C library for each lane.

They are put in after unrolling, so that a task's description and its key still say `exp`.
"""

from __future__ import annotations

import math
from typing import Any, Callable, Dict, Optional

import tvm
from tvm import tir

_LN2_HIGH = 0.693359375  # few enough bits that its multiples are exact
_EXP = [1 / math.factorial(power) for power in range(8)]
_ERF_SCALE, _ERF = 0.3275911, [0, 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429]  # A&S 7.1.26
_SMALL = 0.04  # below it tanh and erf use their series, since 1 - y loses the digits of a small result


def _let(value: Any, body: Callable[[Any], Any]) -> Any:
    variable = tir.Var("v", value.dtype)
    return tir.Let(variable, value, body(variable))


def _like(x: Any, value: float) -> Any:
    scalar = tvm.DataType(x.dtype)
    return tir.Broadcast(tir.const(value, x.dtype.partition("x")[0]), scalar.lanes)


def _polynomial(x: Any, coefficients: Any) -> Any:
    result = _like(x, coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        result = result * x + _like(x, coefficient)
    return result


def _exp(x: Any) -> Any:
    """2^n exp(r), with 2^n written straight into a float's exponent."""

    def scaled(n: Any) -> Any:
        whole = tir.Cast(x.dtype.replace("float", "int"), n)
        power = tir.reinterpret(x.dtype, (whole + _like(whole, 127)) << _like(whole, 23))
        rest = x - n * _like(x, _LN2_HIGH) - n * _like(x, math.log(2) - _LN2_HIGH)
        return _let(rest, lambda r: _polynomial(r, _EXP)) * power

    nearest = tir.floor(x * _like(x, 1 / math.log(2)) + _like(x, 0.5))
    value = _let(tir.max(tir.min(nearest, _like(x, 127)), _like(x, -126)), scaled)
    return tir.Select(x < _like(x, -87.3), _like(x, 0), tir.Select(x > _like(x, 88.72), _like(x, math.inf), value))


def _sigmoid(x: Any) -> Any:
    return _like(x, 1) / (_like(x, 1) + _let(_like(x, 0) - x, _exp))


def _tanh(x: Any) -> Any:
    large = _like(x, 1) - _like(x, 2) / (_let(x + x, _exp) + _like(x, 1))
    return tir.Select(tir.abs(x) < _like(x, _SMALL), x * _polynomial(x * x, [1, -1 / 3]), large)


def _erf(x: Any) -> Any:
    one = _like(x, 1)
    tail = _let(one / (one + _like(x, _ERF_SCALE) * tir.abs(x)), lambda t: _polynomial(t, _ERF))
    large = _let(one - tail * _let(_like(x, 0) - x * x, _exp), lambda y: tir.Select(x < _like(x, 0), -y, y))
    small = x * _polynomial(x * x, [2 / math.sqrt(math.pi), -2 / math.sqrt(math.pi) / 3])
    return tir.Select(tir.abs(x) < _like(x, _SMALL), small, large)


_FUNCTIONS: Dict[str, Callable[[Any], Any]] = {
    "tir.exp": _exp, "tir.sigmoid": _sigmoid, "tir.tanh": _tanh, "tir.erf": _erf,
}  # fmt: skip


def _replace(call: Any) -> Optional[Any]:
    function = _FUNCTIONS.get(getattr(call.op, "name", ""))
    return _let(call.args[0], function) if function and call.dtype.startswith("float32x") else None


@tir.transform.prim_func_pass(opt_level=0)
def vector_math(function: Any, module: Any, context: Any) -> Any:
    return function.with_body(tir.stmt_functor.ir_transform(function.body, None, _replace, ["tir.Call"]))
