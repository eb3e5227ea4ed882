"""How far each element of an output may lie from ONNX Runtime's, and the verdict on a library's outputs.

An element gets a share of its own size, or of the output's typical size if it is near zero. It gets more where ONNX
Runtime's own results are noisier than that. No element's allowance depends on the output's largest value.
"""

from __future__ import annotations

from typing import List, NamedTuple, Optional, Sequence, Tuple

import numpy as np

_HUGE, _GAP = 1e3, 30  # values of this size, so many times above all the others, are masks and not data
_UNDERFLOW, _LEAST_LOGIT = 1e-30, 10  # a smaller probability counts as zero, and a smaller logit as this
_MEAN_MARGIN = 3


class Precision(NamedTuple):
    """How exact a model's arithmetic is."""

    share: float  # of an element's size, by which it may differ
    typical: float  # the quantile of an output's sizes that counts as its typical one
    nudge: float  # the share by which inputs are moved, to see how far rounding could move the outputs
    pooled: float  # the quantile of that noise which every element gets
    margin: float  # times the noise
    mean_share: float = np.inf  # of the typical size, by which the elements may differ on average


# Winograd, reordered sums and vector exponentials round differently, by about a ten-thousandth.
SINGLE = Precision(share=1e-3, typical=0.5, nudge=2e-5, pooled=0.99, margin=4)
HALF = Precision(share=2e-2, typical=0.99, nudge=1e-3, pooled=0.99, margin=4)
CONVERTED = HALF._replace(share=5e-2)  # against float32, with sums in half precision
BFLOAT16 = HALF._replace(share=0.5, nudge=8e-3, mean_share=2e-2)  # ten times as coarse, so the mean does the work
# One value that rounds the other way moves a few elements by whole steps, and another run moves other elements.
QUANTISED = SINGLE._replace(typical=1.0, nudge=1e-3, pooled=1.0, margin=2, mean_share=1e-3)


class Tie(NamedTuple):
    """The floats that decide an integer or boolean output."""

    operands: List[np.ndarray]
    axis: Optional[int]  # along which the output indexes the one operand; None if it compares two
    slack: np.ndarray  # for each element of the first, the difference that counts as none


class Expected(NamedTuple):
    """One output of ONNX Runtime on one input, and how far each element may differ from it."""

    values: np.ndarray
    allowed: np.ndarray
    tie: Optional[Tie] = None
    mean_allowed: float = np.inf  # of all its elements' errors


def typical_size(samples: Sequence[np.ndarray], quantile: float) -> float:
    """Returns a quantile of an output's sizes, less its zeros and its masks. It is 1 for one that has no others."""
    sizes = np.abs(np.concatenate([np.ravel(sample) for sample in samples]).astype(float))
    sizes = np.sort(sizes[np.isfinite(sizes) & (sizes > 0)])
    (gaps,) = np.nonzero((sizes[1:] >= _HUGE) & (sizes[1:] / _GAP > sizes[:-1]))
    data = sizes[: gaps[0] + 1] if len(gaps) else sizes
    return float(np.quantile(data, quantile)) if len(data) else 1.0


def relative_allowance(values: np.ndarray, typical: float, share: float) -> np.ndarray:
    """Returns `share` of each element's size, or of the typical size for one that is smaller."""
    return share * np.fmax(np.abs(values.astype(float)), typical)


def softmax_allowance(values: np.ndarray, typical: float, share: float) -> np.ndarray:
    """A small probability does not come from sums that cancel, so it is held to `share` of its logarithm as well."""
    sizes = np.fmax(values.astype(float), _UNDERFLOW)
    by_logarithm = sizes * share * np.fmax(-np.log(sizes), _LEAST_LOGIT) + _UNDERFLOW
    return np.fmin(relative_allowance(values, typical, share), by_logarithm)


def noise_between(values: np.ndarray, variants: Sequence[np.ndarray]) -> np.ndarray:
    """Returns how far each element moved among some other runs of the reference, which should have changed nothing."""
    noise = np.zeros(values.shape)
    with np.errstate(invalid="ignore"):
        for variant in variants:
            if variant.shape == values.shape:
                noise = np.fmax(noise, np.abs(variant.astype(float) - values.astype(float)))
    return np.asarray(noise)


def noise_floor(samples: Sequence[np.ndarray], noises: Sequence[np.ndarray], typical: float, quantile: float) -> float:
    """Returns the noise that any element of an output may have. A large element's noise is only its own."""
    pooled = np.concatenate([noise[np.abs(sample) <= typical] for sample, noise in zip(samples, noises)])
    pooled = pooled[np.isfinite(pooled)]
    return float(np.quantile(pooled, quantile)) if len(pooled) else 0.0


def mean_allowance(noises: Sequence[np.ndarray], least: float) -> float:
    """Returns the mean error that an output may have. Narrow numbers move a few elements far, and most hardly."""
    noise = max(float(np.mean(each[np.isfinite(each)])) if np.isfinite(each).any() else 0.0 for each in noises)
    return max(_MEAN_MARGIN * noise, least)


class Finding(NamedTuple):
    """How a library's outputs stand to the expected ones."""

    largest_error: Optional[float]  # None if they have other shapes, or NaN or infinities in other places
    fault: Optional[str]  # says where the worst wrong element is, or None if all are right


def assess(names: Sequence[str], found: Sequence[np.ndarray], expected: Sequence[Expected]) -> Finding:
    """Judges every element of a library's outputs on one input."""
    if len(found) != len(expected):
        return Finding(None, f"it has {len(found)} outputs, not {len(expected)}")
    largest, faults = 0.0, []
    for name, ours, theirs in zip(names, found, expected):
        if ours.shape != theirs.values.shape:
            return Finding(None, f"output {name!r} has the shape {ours.shape}, not {theirs.values.shape}")
        errors, wrong = _compare(np.atleast_1d(ours), theirs)
        largest = max(largest, float(errors.max(initial=0)))
        if wrong.any():
            worst = np.unravel_index(np.argmax(np.where(wrong, errors, -1)), ours.shape or (1,))[: ours.ndim]
            faults.append(
                f"output {name!r} has {ours[worst]!s} for {theirs.values[worst]!s} "
                f"at {list(map(int, worst))}, and {wrong.sum()} of its {wrong.size} elements are wrong"
            )
        elif errors.size and errors.mean() > theirs.mean_allowed:
            faults.append(
                f"output {name!r} is off by {errors.mean():.2g} on average, not {theirs.mean_allowed:.2g} at most"
            )
    return Finding(largest if np.isfinite(largest) else None, next(iter(faults), None))


def _compare(ours: np.ndarray, expected: Expected) -> Tuple[np.ndarray, np.ndarray]:
    """Returns each element's error, which is infinite if only one side is finite, and whether it is too large."""
    theirs = expected.values.reshape(ours.shape)
    with np.errstate(invalid="ignore"):
        differs = (ours != theirs) & ~((ours != ours) & (theirs != theirs))  # two NaNs agree
        errors = np.where(differs, np.abs(ours.astype(float) - theirs.astype(float)), 0)
    errors[np.isnan(errors)] = np.inf
    allowed = expected.allowed.reshape(ours.shape)
    wrong = differs & (
        (errors > allowed) | (allowed == 0) | np.isinf(errors)
    )  # doubles hide a large integer's last bits
    if expected.tie and wrong.any():
        wrong &= ~_is_tied(ours, theirs, expected.tie)
    return errors, wrong


def _is_tied(ours: np.ndarray, theirs: np.ndarray, tie: Tie) -> np.ndarray:
    if tie.axis is None:
        first, second = tie.operands
        return np.reshape(np.abs(first.astype(float) - second.astype(float)) <= tie.slack, ours.shape)
    (scores,), shape = tie.operands, list(tie.operands[0].shape)
    exists = (ours >= 0) & (ours < shape[tie.axis])
    shape[tie.axis] = -1

    def chosen(values: np.ndarray, indices: np.ndarray) -> np.ndarray:
        places = np.where(exists, indices, 0).astype(np.int64).reshape(shape)
        return np.take_along_axis(values, places, tie.axis).astype(float).reshape(ours.shape)

    return exists & (np.abs(chosen(scores, ours) - chosen(scores, theirs)) <= chosen(tie.slack, theirs))
