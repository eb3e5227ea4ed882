"""The steps that make a model's features: spectra, thresholds, chosen columns and counts of n-grams."""

from __future__ import annotations

from typing import Dict

import numpy as np

from tkd_agent.frontend.simplify.values import Call, Replacement, Rule, Unsupported, Value, join, total

# A Fourier transform is a matrix product, since that has tilings and an audio model's frames are short.
_LONGEST = 4096  # the matrix grows with the square


def _transformed(x: Value, length: int, inverse: bool = False, one_sided: bool = False) -> Value:
    """`x` is [..., samples, parts], where the parts are the real one and perhaps the imaginary one."""
    *outer, samples, parts = x.shape
    if length > _LONGEST:
        raise Unsupported(f"is over {_LONGEST:,} samples long")
    if inverse and one_sided:
        basis = np.fft.irfft(np.eye(samples)[:, None] * np.array([1, 1j])[:parts, None], length)[..., None]
    else:
        units = np.eye(samples)[:, None] * np.array([1, 1j])[:parts, None]
        spectra = (np.fft.ifft if inverse else np.fft.fft)(units, length)[..., : length // 2 + 1 if one_sided else None]
        basis = np.stack([spectra.real, spectra.imag], axis=-1)
    matrix = basis.reshape(samples * parts, -1).astype(x.dtype)
    return (x.reshape(-1, samples * parts) @ matrix).reshape(*outer, *basis.shape[2:])


def _fourier_transform(call: Call) -> Replacement:
    x, inverse, one_sided = call.input(), call.get("inverse", 0), call.get("onesided", 0)
    axis = (call.get("axis", 1) if call.opset < 20 else call.numbers(2, [-2])[0]) % x.rank
    (length,) = call.numbers(1, [2 * (x.shape[axis] - 1) if inverse and one_sided else x.shape[axis]])
    return _transformed(x.move_axis(axis, -2), length, inverse, one_sided).move_axis(-2, axis)


def _short_time_transform(call: Call) -> Replacement:
    x, (step,), window = call.input(), call.numbers(1), call.optional(2)
    (length,) = call.numbers(3, window.shape if window else x.shape[1:2])
    starts = np.arange(0, x.shape[1] - length + 1, step)
    frames = x.reshape(*x.shape[:2], -1).take(1, starts[:, None] + np.arange(length))
    return _transformed(frames * window.reshape(-1, 1) if window else frames, length, one_sided=call.get("onesided", 1))


def _binarise(call: Call) -> Replacement:
    x = call.input()
    return x.apply("Greater", call.get("threshold", 0.0)).cast(x.dtype)


def _extract(call: Call) -> Replacement:
    x, indices = call.given
    return (x if x.rank > 1 else x.reshape(1, -1)).take(-1, indices.reshape(-1))


def _occurrences(rows: Value, grams: np.ndarray, steps: range) -> Value:
    """Counts in each row of tokens each of the n-grams, which have one length, at each step between their tokens."""
    (count, length), (batch, tokens) = grams.shape, rows.shape
    found = [rows.graph.constant(np.zeros((batch, count), np.float32))]
    for step in steps:
        places = np.arange(tokens - (length - 1) * step)[:, None, None] + step * np.arange(length)
        if places.size:
            matches = rows.take(1, places).apply("Equal", grams).cast(np.float32)
            found.append(matches.apply("ReduceMin", axes=[3], keepdims=0).apply("ReduceSum", [1], keepdims=0))
    return total(found)


def _term_frequencies(call: Call) -> Replacement:
    if "pool_int64s" not in call.attributes:
        raise Unsupported("reads text")
    x, columns = call.input(), call.get("ngram_indexes")
    rows = x.cast(np.int64).reshape(-1, x.shape[-1])
    pools, counts = np.split(np.array(call.get("pool_int64s"), np.int64), call.get("ngram_counts")[1:]), []
    for length, pool in enumerate(pools, 1):
        longest_step = 1 if length == 1 else call.get("max_skip_count") + 1
        is_wanted = call.get("min_gram_length") <= length <= call.get("max_gram_length")
        if pool.size:
            counts.append(_occurrences(rows, pool.reshape(-1, length), range(1, longest_step + 1 if is_wanted else 1)))
    found, mode = join(1, counts), call.get("mode")
    weights = np.ones(len(columns)) if mode == "TF" else np.array(call.get("weights") or [1.0] * len(columns))
    placing = (np.equal.outer(columns, np.arange(max(columns) + 1)) * weights[:, None]).astype(np.float32)
    return ((found.apply("Min", 1.0) if mode == "IDF" else found) @ placing).reshape(*x.shape[:-1], -1)


RULES: Dict[str, Rule] = {
    "DFT": _fourier_transform,
    "STFT": _short_time_transform,
    "TfIdfVectorizer": _term_frequencies,
    "ai.onnx.ml.ArrayFeatureExtractor": _extract,
    "ai.onnx.ml.Binarizer": _binarise,
}
