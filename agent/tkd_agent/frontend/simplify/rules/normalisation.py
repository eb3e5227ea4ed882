"""Normalisations. The standard's own definitions subtract two large means of squares, and so lose digits."""

from __future__ import annotations

from typing import Dict, List, Optional, Sequence

import numpy as np

from tkd_agent.frontend.simplify.values import Call, Replacement, Rule, Value, total

_EPSILON, _FUSED_EPSILON = 1e-5, 1e-12  # the standard's default, and ONNX Runtime's


def _normalised(x: Value, axes: Sequence[int], epsilon: float, centred: bool = True) -> List[Value]:
    """Returns the result, the mean and the inverse of the deviation. Half precision would overflow in the squares."""
    wide = x.cast(np.float32) if x.dtype == np.float16 else x
    mean = wide.mean(*axes)
    rest = wide - mean if centred else wide
    inverse = (rest.apply("Pow", 2).mean(*axes) + epsilon).apply("Sqrt").apply("Reciprocal")
    return [(rest * inverse).cast(x.dtype), mean, inverse]


def _scaled(x: Value, scale: Value, bias: Optional[Value]) -> Value:
    return x.cast(scale.dtype) * scale + bias if bias else x.cast(scale.dtype) * scale


def _by_channel(x: Value, values: Value) -> Value:
    return values.reshape(-1, *[1] * (x.rank - 2)).cast(x.dtype)


def _layer(call: Call) -> Replacement:
    x, centred = call.input(), call.operator == "LayerNormalization"
    axes = range(x.rank)[call.get("axis", -1) :]
    normal, mean, inverse = _normalised(x, axes, call.get("epsilon", _EPSILON), centred)
    result = _scaled(normal, call.input(1), call.optional(2))
    return [result, mean, inverse] if centred else [result, inverse]


def _skip_layer(call: Call) -> Replacement:
    centred = "Simplified" not in call.operator
    x = total([*call.given[:2], *filter(None, [call.optional(4 if centred else 3)])])
    normal, mean, inverse = _normalised(x, [-1], call.get("epsilon", _FUSED_EPSILON), centred)
    return [_scaled(normal, call.input(2), call.optional(3) if centred else None), mean, inverse, x]


def _embed_layer(call: Call) -> Replacement:
    tokens, segments, mask = call.input(), call.optional(1), call.optional(7)
    positions = call.optional(8) or np.arange(tokens.shape[1])
    x = call.input(2).take(0, tokens) + call.input(3).take(0, positions)
    x = x + call.input(4).take(0, segments) if segments else x
    normal, _, _ = _normalised(x, [-1], call.get("epsilon", _FUSED_EPSILON))
    lengths = mask.apply("ReduceSum", [1], keepdims=0) if mask else call.graph.constant([0] * x.shape[0], "i4")
    return [_scaled(normal, call.input(5), call.input(6)), lengths, x]


def _group(call: Call) -> Replacement:
    """Its scale and its bias are by group in opset 18, and by channel from 21."""
    x, scale, bias = call.given
    normal, _, _ = _normalised(x.reshape(x.shape[0], call.get("num_groups"), -1), [2], call.get("epsilon", _EPSILON))
    normal = normal.reshape(x.shape[0], scale.size, -1)
    return _scaled(normal, _by_channel(normal, scale), _by_channel(normal, bias)).reshape(*x.shape)


def _batch(call: Call) -> Replacement:
    x, scale, bias, *statistics = call.given
    epsilon = call.get("epsilon", _EPSILON)
    if not call.get("training_mode"):
        return call.changed(x, *(each.cast(x.dtype) for each in (scale, bias, *statistics)), epsilon=epsilon)
    axes, momentum = [0, *range(2, x.rank)], call.get("momentum", 0.9)
    normal, mean, _ = _normalised(x, axes, epsilon)
    own = mean, (x - mean).apply("Pow", 2).mean(*axes)
    running = [old * momentum + new.reshape(-1) * (1 - momentum) for old, new in zip(statistics, own)]
    return [_scaled(normal, _by_channel(x, scale), _by_channel(x, bias)), *running]


def _by_norm(call: Call) -> Replacement:
    x = call.input()
    norm = x.apply(f"ReduceL{call.get('p', 2)}", axes=[call.get("axis", -1)])
    return x / call.graph.add("Where", norm.apply("Equal", 0), 1, norm)


def _local_response(call: Call) -> Replacement:
    """The engines' own is for images, and for a window of an odd size."""
    x, size = call.input(), call.get("size")
    if x.rank == 4 and size % 2:
        return None
    before, after = ([0, side, *[0] * (x.rank - 2)] for side in ((size - 1) // 2, size // 2))
    squares = (x * x).pad(before, after)
    sums = total([squares.slice(1, start, start + x.shape[1]) for start in range(size)])
    return x / (sums * (call.get("alpha", 1e-4) / size) + call.get("bias", 1.0)).apply("Pow", call.get("beta", 0.75))


RULES: Dict[str, Rule] = {
    **dict.fromkeys(("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization"), _layer),
    "BatchNormalization": _batch,
    "GroupNormalization": _group,
    "LpNormalization": _by_norm,
    "LRN": _local_response,
    "com.microsoft.EmbedLayerNormalization": _embed_layer,
    "com.microsoft.SkipLayerNormalization": _skip_layer,
    "com.microsoft.SkipSimplifiedLayerNormalization": _skip_layer,
}
