"""Attention and rotary embeddings: the standard's, and ONNX Runtime's."""

from __future__ import annotations

import math
from typing import Dict, List, Optional

import numpy as np

from tkd_agent.frontend.simplify.values import Call, Replacement, Rule, Unsupported, Value, join, stack, total

_FILTER = -10_000.0  # what ONNX Runtime adds to a masked score


def _into_heads(x: Value, heads: int) -> Value:
    """Takes [batch, tokens, heads * size] to [batch, heads, tokens, size]."""
    return x.reshape(*x.shape[:2], heads, -1).transpose(0, 2, 1, 3) if x.rank == 3 else x


def _from_heads(x: Value) -> Value:
    return x.transpose(0, 2, 1, 3).reshape(x.shape[0], x.shape[2], -1)


def _scores(call: Call, queries: Value, keys: Value) -> Value:
    return queries @ _shared(keys, queries).transpose(0, 1, 3, 2) * (call.get("scale") or queries.shape[3] ** -0.5)


def _shared(x: Value, queries: Value) -> Value:
    """Several heads of queries may share one of keys and of values."""
    heads = queries.shape[1]
    return x if x.shape[1] == heads else x.take(1, np.arange(heads) // (heads // x.shape[1]))


def _causal(scores: Value, past: int, filling: float) -> Value:
    queries, keys = scores.shape[2:]
    return scores.graph.constant(np.where(np.tri(queries, keys, past, bool), 0, filling), scores.dtype)


def _refuse_inputs(call: Call, positions: Dict[int, str]) -> None:
    for position, name in positions.items():
        if call.optional(position):
            raise Unsupported(f"has {name}, which TKD cannot compile")


def _attention(call: Call) -> Replacement:
    _refuse_inputs(call, {6: "lengths for its keys"})
    queries = _into_heads(call.input(0), call.get("q_num_heads"))
    keys, values = (_into_heads(call.input(position), call.get("kv_num_heads")) for position in (1, 2))
    mask, past = call.optional(3), call.optional(4)
    if past:
        keys, values = join(2, [past, keys]), join(2, [call.input(5), values])
    scores, cap = _scores(call, queries, keys), call.get("softcap")
    capped = (scores / cap).apply("Tanh") * cap if cap else scores
    biases = [_causal(scores, past.shape[2] if past else 0, -math.inf)] if call.get("is_causal") else []
    if mask:
        if mask.dtype == bool:
            mask = mask.apply("Where", call.graph.constant(0, scores.dtype), -math.inf)
        missing = [0] * (mask.rank - 1) + [keys.shape[2] - mask.shape[-1]]
        biases.append(mask if mask.shape[-1] == 1 else mask.pad([0] * mask.rank, missing, -math.inf))
    masked = capped + total(biases) if biases else capped
    weights = masked.apply("Softmax", axis=-1)
    result = weights @ _shared(values, queries)
    inner = (scores, masked, capped, weights)[call.get("qk_matmul_output_mode", 0)]
    return [_from_heads(result) if call.input().rank == 3 else result, keys, values, inner]


def _padding_bias(mask: Value, scores: Value, filling: float) -> Value:
    """A mask is each sequence's length, or its ends and then its starts, or a flag for each key, or for each pair."""
    batch, positions = scores.shape[0], np.arange(scores.shape[3], dtype=mask.dtype)
    if mask.rank == 1:
        bounds = mask.reshape(-1, 1)
        seen = bounds.slice(0, 0, batch).apply("Greater", positions)
        if mask.size == 2 * batch:
            seen = seen.apply("And", bounds.slice(0, batch, 2 * batch).apply("LessOrEqual", positions))
    elif mask.rank <= 3:
        seen = mask.apply("Greater", 0)
    else:
        raise Unsupported("has a mask of four dimensions")
    seen = seen.reshape(batch, 1, -1, seen.shape[-1])
    return seen.apply("Where", scores.graph.constant(0, scores.dtype), filling)


def _attend(
    call: Call, parts: List[Value], mask: Optional[Value], bias: Optional[Value], past: List[Value]
) -> List[Value]:
    """Returns the result of one of ONNX Runtime's operators, and all its keys and values."""
    queries, keys, values = (_into_heads(part, call.get("num_heads")) for part in parts)
    if past:
        keys, values = join(2, [past[0], keys]), join(2, [past[1], values])
    scores, filling = _scores(call, queries, keys), call.get("mask_filter_value", _FILTER)
    biases = [*filter(None, [bias]), *([_padding_bias(mask, scores, filling)] if mask else [])]
    if call.get("unidirectional") and queries.shape[2] > 1:
        biases.append(_causal(scores, keys.shape[2] - queries.shape[2], float(np.finfo(scores.dtype).min)))
    weights = (scores + total(biases) if biases else scores).apply("Softmax", axis=-1)
    return [_from_heads(weights @ values), keys, values]


def _packed_attention(call: Call) -> Replacement:
    _refuse_inputs(call, {6: "a shared buffer for its past"})
    if call.get("do_rotary"):
        raise Unsupported("has do_rotary=1, which TKD cannot compile")
    x, weights, bias, past = call.input(), call.input(1), call.optional(2), call.optional(4)
    sizes = call.get("qkv_hidden_sizes", [weights.shape[1] // 3] * 3)
    parts = (x @ weights + bias if bias else x @ weights).split(2, sizes)
    earlier = [past.take(0, 0), past.take(0, 1)] if past else []
    result, *present = _attend(call, parts, call.optional(3), call.optional(5), earlier)
    return [result, stack(0, present)] if call.outputs > 1 else result


def _multi_head_attention(call: Call) -> Replacement:
    _refuse_inputs(call, {8: "a shared buffer for its past"})
    parts, bias = [call.input(position) for position in range(3)], call.optional(3)
    if bias:
        sizes = [part.size // (part.shape[0] * part.shape[-2]) for part in parts]
        parts = [part + own if part.rank == 3 else part for part, own in zip(parts, bias.split(0, sizes))]
    return _attend(call, parts, call.optional(4), call.optional(5), list(filter(None, call.inputs[6:8])))


def _rotated(call: Call, cosines: Value, sines: Value, heads: int) -> Value:
    """The angles are [batch, tokens, pairs]. Channels beyond those pairs stay as they are."""
    x, pairs = _into_heads(call.input(), heads), cosines.shape[-1]
    cosines, sines = (each.apply("Unsqueeze", [1]) for each in (cosines, sines))
    if call.get("interleaved"):
        real, imaginary = x.slice(3, 0, 2 * pairs, 2), x.slice(3, 1, 2 * pairs, 2)
    else:
        real, imaginary = x.split(3, [pairs, pairs])
    halves = [real * cosines - imaginary * sines, real * sines + imaginary * cosines]
    turned = stack(4, halves).reshape(*x.shape[:3], -1) if call.get("interleaved") else join(3, halves)
    result = join(3, [turned, x.slice(3, 2 * pairs, x.shape[3])])
    return _from_heads(result) if call.input().rank == 3 else result


def _rotary_embedding(call: Call) -> Replacement:
    positions = call.optional(3)
    cosines, sines = (call.input(n).take(0, positions) if positions else call.input(n) for n in (1, 2))
    return _rotated(call, cosines, sines, call.get("num_heads"))


def _runtime_rotary_embedding(call: Call) -> Replacement:
    x, positions, cosines, sines = call.given
    if positions.size == 1:  # that of the first token
        positions = positions.reshape(1, 1) + np.arange(x.shape[-2], dtype=positions.dtype)
    heads = call.get("num_heads") or x.shape[-1] // (2 * cosines.shape[-1])
    return _rotated(call, cosines.take(0, positions), sines.take(0, positions), heads)


RULES: Dict[str, Rule] = {
    "Attention": _attention,
    "RotaryEmbedding": _rotary_embedding,
    "com.microsoft.Attention": _packed_attention,
    "com.microsoft.MultiHeadAttention": _multi_head_attention,
    "com.microsoft.RotaryEmbedding": _runtime_rotary_embedding,
}
