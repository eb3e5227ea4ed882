"""Fourier transforms, as matrix products. Those have tilings, and an audio model's frames are short."""

from __future__ import annotations

from typing import Dict

import numpy as np

from tkd_agent.frontend.simplify.values import Call, Replacement, Rule, Unsupported, Value

_LONGEST = 4096  # since the matrix grows with the square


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


RULES: Dict[str, Rule] = {"DFT": _fourier_transform, "STFT": _short_time_transform}
