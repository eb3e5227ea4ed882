"""Resize and GridSample. Each result is a weighted sum of a few of the input's pixels, which are gathered."""

from __future__ import annotations

import itertools
import math
from functools import reduce
from typing import Any, Callable, Dict, List, NamedTuple, Tuple

import numpy as np

from tkd_agent.frontend.simplify.values import Call, Replacement, Rule, Unsupported, Value, total

_ROUNDINGS: Dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "round_prefer_floor": lambda place: np.ceil(place - 0.5),
    "round_prefer_ceil": lambda place: np.floor(place + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}
_CUBIC = -0.75  # the usual coefficient
_CROP = "tf_crop_and_resize"


class _Axis(NamedTuple):
    """How one axis is resized."""

    size: int
    result: int
    scale: float
    region: Tuple[float, float] = (0.0, 1.0)


class _Taps(NamedTuple):
    """For each place of the result, the places that it reads and their weights."""

    sources: np.ndarray
    weights: np.ndarray

    def is_like(self, other: _Taps) -> bool:
        return np.array_equal(self.sources, other.sources) and np.allclose(self.weights, other.weights, atol=1e-5)


def _axes(call: Call) -> List[_Axis]:
    x, scales, sizes = call.input(), call.numbers(2), call.numbers(3)
    named = [axis % x.rank for axis in call.get("axes", range(x.rank))]
    policy, given = call.get("keep_aspect_ratio_policy", "stretch"), np.array([x.shape[axis] for axis in named], "f4")
    if not sizes:
        sizes = (given * np.array(scales, "f4")).astype(int).tolist()
    elif policy == "stretch":
        scales = (np.array(sizes, "f4") / given).tolist()
    else:
        scale = (min if policy == "not_larger" else max)(np.array(sizes, "f4") / given)
        scales, sizes = [float(scale)] * len(named), np.floor(given * scale + 0.5).astype(int).tolist()
    bounds = call.numbers(1) if call.get("coordinate_transformation_mode") == _CROP else []
    axes = [_Axis(size, size, 1.0) for size in x.shape]
    for number, axis in enumerate(named):
        region = (bounds[number], bounds[number + len(named)]) if bounds else (0.0, 1.0)
        axes[axis] = _Axis(x.shape[axis], sizes[number], scales[number], region)
    return axes


def _places(axis: _Axis, mode: str) -> np.ndarray:
    """Returns where in the input each place of the result lies. It rounds as ONNX Runtime does, for the ties."""
    size, result, scale, (start, end) = axis
    at, last, steps = np.arange(result, dtype="f4"), size - 1, max(result - 1, 1)
    centres = (at + 0.5) / np.float32(scale) - 0.5
    places = {
        "align_corners": at * last / steps,
        "asymmetric": at / np.float32(scale),
        "half_pixel": centres,
        "half_pixel_symmetric": centres + size / 2 * (1 - result / (scale * size)),
        "pytorch_half_pixel": centres if result > 1 else at,
        "tf_half_pixel_for_nn": (at + 0.5) / np.float32(scale),
        _CROP: start * last + at * (end - start) * last / steps if result > 1 else at + (start + end) * last / 2,
    }
    return np.asarray(places[mode])


def _cubic(distance: Any, a: float, is_near: bool) -> Any:
    if is_near:
        return (distance * (a + 2) - (a + 3)) * distance * distance + 1
    return ((distance * a - 5 * a) * distance + 8 * a) * distance - 4 * a


def _taps(axis: _Axis, options: Dict[str, Any]) -> _Taps:
    places = _places(axis, options.get("coordinate_transformation_mode", "half_pixel"))[:, None].astype(float)
    mode = options.get("mode", "nearest")
    if mode == "nearest":
        nearest = _ROUNDINGS[options.get("nearest_mode", "round_prefer_floor")](places)
        return _Taps(np.clip(nearest, 0, axis.size - 1).astype(int), np.ones_like(places))
    stretch = max(1 / axis.scale, 1) if options.get("antialias") else 1
    reach = math.ceil(stretch * (2 if mode == "cubic" else 1))
    sources = np.floor(places).astype(int) + np.arange(1 - reach, reach + 1)
    distances, a = np.abs(sources - places) / stretch, options.get("cubic_coeff_a", _CUBIC)
    if mode == "cubic":
        weights = np.select([distances <= 1, distances < 2], [_cubic(distances, a, near) for near in (True, False)])
    else:
        weights = np.maximum(1 - distances, 0)
    if options.get("exclude_outside"):
        weights = np.where((sources >= 0) & (sources < axis.size), weights, 0)
    return _Taps(np.clip(sources, 0, axis.size - 1), weights / np.maximum(weights.sum(axis=1, keepdims=True), 1e-30))


def _as_the_engines_have_it(call: Call, axes: List[_Axis]) -> Replacement:
    """They resize an image by whole factors to its nearest pixels, or to given sizes between four of them."""
    x, mode = call.input(), call.get("mode", "nearest")
    if x.rank != 4 or x.dtype.kind != "f" or any(axis.result != axis.size for axis in axes[:2]):
        return None
    forms: List[Dict[str, Any]] = []
    if mode == "linear":
        forms = [{"coordinate_transformation_mode": name} for name in ("half_pixel", "asymmetric", "align_corners")]
    elif mode == "nearest" and not any(axis.result % axis.size for axis in axes):
        forms = [{"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}]
    exact = [_Axis(axis.size, axis.result, axis.result / axis.size) for axis in axes]
    for form in ({"mode": mode, **each} for each in forms if min(axis.result for axis in axes[2:]) > 1):
        if all(_taps(axes[n], call.attributes).is_like(_taps(exact[n], form)) for n in (2, 3)):
            return call.changed(x, None, None, [axis.result for axis in axes], **form)
    return None


def _resize(call: Call) -> Replacement:
    given, axes = call.input(), _axes(call)
    crops = call.get("coordinate_transformation_mode") == _CROP
    if not crops and all(axis.result == axis.size for axis in axes):
        return given
    if not crops and (kept := _as_the_engines_have_it(call, axes)):
        return kept
    is_exact = given.dtype.kind == "f" or call.get("mode", "nearest") == "nearest"
    x, outside = given if is_exact else given.cast(np.float32), np.zeros((), bool)
    for number, axis in enumerate(axes):
        if axis != _Axis(axis.size, axis.size, 1.0):
            sources, weights = _taps(axis, call.attributes)
            terms = [x.take(number, each) for each in sources.T]
            x = terms[0] if len(terms) == 1 else total([t * x.along(number, w) for t, w in zip(terms, weights.T)])
        places = _places(axis, _CROP)
        outside = np.logical_or.outer(outside, (places < 0) | (places > axis.size - 1)) if crops else outside
    if outside.any():
        x = call.graph.add("Where", outside, call.get("extrapolation_value", 0.0), x)
    return x.cast(given.dtype)


def _reflected(place: Value, low: float, high: float) -> Value:
    if high <= low:
        return place * 0
    period = 2 * (high - low)
    within = place - low - ((place - low) / period).apply("Floor") * period
    return high - (within - (high - low)).apply("Abs")


def _grid_taps(call: Call, place: Value, size: int) -> List[Tuple[Value, Value]]:
    """Returns the pixels along one axis that each place of the grid reads, with their weights."""
    mode, padding = call.get("mode", "linear"), call.get("padding_mode", "zeros")
    low, high = (0.0, size - 1.0) if call.get("align_corners") else (-0.5, size - 0.5)
    place = (place + 1) * ((high - low) / 2) + low
    if mode == "nearest":
        taps = [(place.apply("Round"), call.graph.constant(1, place.dtype))]
    else:
        first = place.apply("Floor")
        past = place - first
        weights = [1 - past, past]
        if mode.endswith("cubic"):
            weights = [_cubic(d, _CUBIC, 0 < n < 3) for n, d in enumerate((past + 1, past, 1 - past, 2 - past))]
        taps = [(first + step, weight) for step, weight in enumerate(weights, 1 - len(weights) // 2)]
    found = []
    for pixel, weight in taps:
        within = (_reflected(pixel, low, high) if padding == "reflection" else pixel).clip(0, size - 1)
        weight = weight * within.apply("Equal", pixel).cast(place.dtype) if padding == "zeros" else weight
        found.append((within.cast(np.int64).clip(0, size - 1), weight))  # again, since a NaN passes the first
    return found


def _grid_sample(call: Call) -> Replacement:
    x, grid = call.given
    batch, channels, *image = x.shape
    if x.dtype.kind != "f":
        raise Unsupported("samples integers")
    points = grid.reshape(batch, -1, len(image))
    by_axis = [_grid_taps(call, points.take(2, len(image) - 1 - axis), size) for axis, size in enumerate(image)]
    pixels, terms = x.move_axis(1, -1).reshape(-1, channels), []
    for corner in itertools.product(*by_axis):
        position = call.graph.constant(np.arange(batch)[:, None], np.int64)
        for (pixel, _), size in zip(corner, image):
            position = position * size + pixel
        weight = reduce(Value.__mul__, (weight for _, weight in corner)).cast(x.dtype)
        terms.append(pixels.take(0, position) * weight.apply("Unsqueeze", [-1]))
    return total(terms).transpose(0, 2, 1).reshape(batch, channels, *grid.shape[1:-1])


def _affine_grid(call: Call) -> Replacement:
    theta, (batch, _, *image) = call.input(), call.numbers(1)
    ends = [1 if call.get("align_corners") else 1 - 1 / size for size in image]
    places = np.meshgrid(*(np.linspace(-end, end, size) for end, size in zip(ends, image)), indexing="ij")
    points = np.stack([*reversed(places), np.ones(image)]).reshape(len(image) + 1, -1)
    return (theta @ points.astype(theta.dtype)).transpose(0, 2, 1).reshape(batch, *image, len(image))


RULES: Dict[str, Rule] = {"AffineGrid": _affine_grid, "GridSample": _grid_sample, "Resize": _resize}
