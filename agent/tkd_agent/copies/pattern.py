"""Finds loops in a table that says where each element of a result comes from."""

from __future__ import annotations

from typing import List, NamedTuple, Optional, Tuple

import numpy as np

from tkd_agent.bands.footprint import Footprint, Spans, footprint_of

OFFSET_BITS = 40  # an element's origin is the position of its input, and then its offset in that input

_MOST_BANDS, _MOST_RUNS = 32, 64


class Digit(NamedTuple):
    """One digit of a row's number, and how far a step of it moves through a tensor."""

    extent: int
    stride: int


class Run(NamedTuple):
    """Some neighbouring elements of each row, which lie at equal distances in one input."""

    column: int
    length: int
    input: int
    offset: int  # of its first element, in the first row
    stride: int
    rows: Tuple[Digit, ...]  # how that offset moves with the row, least significant first


class Band(NamedTuple):
    """Some neighbouring rows of a result that all have the same runs. A row goes along the last axis."""

    offset: int  # in the result
    height: int  # in rows
    rows: Tuple[Digit, ...]  # how that offset moves with the row
    runs: List[Run]


def bands_of(origins: np.ndarray) -> Optional[List[Band]]:
    """Returns the bands that make a result with these origins, or None if it is too irregular to gain from them."""
    width = next((size for size in reversed(origins.shape) if size > 1), 1)
    rows = origins.reshape(-1, width)
    inputs = rows >> OFFSET_BITS
    # Within a run, two rows of a band have the same steps. Between two inputs, the step means nothing.
    steps = np.where(np.diff(inputs) == 0, np.diff(rows), 0)
    changes = (inputs[1:] != inputs[:-1]).any(axis=1) | (steps[1:] != steps[:-1]).any(axis=1)
    edges = [0, *(np.flatnonzero(changes) + 1).tolist(), len(rows)]
    if len(edges) > _MOST_BANDS + 1:
        return None
    bands = []
    for first, end in zip(edges, edges[1:]):
        runs = _runs(rows[first:end])
        if runs is None:
            return None
        bands.append(_in_reading_order(Band(first * width, end - first, (Digit(end - first, width),), runs)))
    return bands


def copy_footprint(
    origins: List[np.ndarray], results: List[List[Band]], inputs: int, element_bytes: int
) -> Optional[Footprint]:
    """Returns the footprint of a kernel that writes one band of one result, row after row."""
    (band, *others), *further = results
    if others or further or len(band.rows) > 1:
        return None
    rows = origins[0].reshape(band.height, -1)
    edges = element_bytes * rows.shape[1] * np.arange(band.height + 1)

    def spans(position: int) -> Optional[Spans]:
        offsets = element_bytes * (rows[:, rows[0] >> OFFSET_BITS == position] - (position << OFFSET_BITS))
        return (offsets.min(axis=1), offsets.max(axis=1) + element_bytes) if offsets.size else None

    return footprint_of((edges[:-1], edges[1:]), list(map(spans, range(inputs))))


def _runs(rows: np.ndarray) -> Optional[List[Run]]:
    runs: List[Run] = []
    origins, column = rows[0].tolist(), 0
    while column < len(origins):
        source, offset = divmod(origins[column], 1 << OFFSET_BITS)
        length, stride = 1, 1
        if column + 1 < len(origins) and origins[column + 1] >> OFFSET_BITS == source:
            stride = origins[column + 1] - origins[column]
            while column + length < len(origins) and origins[column + length] == origins[column] + length * stride:
                length += 1
        digits = digits_of(rows[:, column] - origins[column])
        if digits is None or len(runs) == _MOST_RUNS:
            return None
        runs.append(Run(column, length, source, offset, stride, digits))
        column += length
    return runs


def digits_of(offsets: np.ndarray) -> Optional[Tuple[Digit, ...]]:
    """Returns the digits of a row's number of which the offsets are a weighted sum, if there are any."""
    digits = []
    while len(offsets) > 1:
        stride = int(offsets[1])
        breaks = np.flatnonzero(offsets != stride * np.arange(len(offsets)))
        extent = int(breaks[0]) if len(breaks) else len(offsets)
        if len(offsets) % extent or (np.diff(offsets.reshape(-1, extent)) != stride).any():
            return None
        digits.append(Digit(extent, stride))
        offsets = offsets[::extent]
    return tuple(digits)


def _in_reading_order(band: Band) -> Band:
    """A transpose uses one element of each cache line for a row, so the rows that share those lines come together."""
    run, *others = band.runs
    if others or run.stride == 1 or len(run.rows) < 2:
        return band
    ((_, step),), written = band.rows, []
    for digit in run.rows:
        written.append(Digit(digit.extent, step))
        step *= digit.extent
    order = sorted(range(len(written)), key=lambda n: abs(run.rows[n].stride))
    reordered = run._replace(rows=tuple(run.rows[n] for n in order))
    return band._replace(rows=tuple(written[n] for n in order), runs=[reordered])
