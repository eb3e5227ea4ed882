"""Which bytes of its tensors each part of a kernel's parallel loop reads and writes."""

from __future__ import annotations

from typing import List, NamedTuple, Optional, Sequence, Tuple

import numpy as np

Spans = Tuple[np.ndarray, np.ndarray]  # for each iteration, the first byte that it touches and the end

_ALIGNMENT = 64  # bytes that the kernels assume of each tensor
_LEAST_BYTES, _MOST_SLICES = 4 << 10, 512  # so that calling a slice costs little beside running it


class Footprint(NamedTuple):
    """A kernel's one loop falls into equal slices, each of which writes the next `slice_bytes` of its one result."""

    slices: int
    slice_bytes: int
    reads: List[List[Tuple[int, int]]]  # of each input, the span of each slice; none if a slice may read any of it


def has_few_weights(weight_bytes: int, activation_bytes: int, cache_bytes: int) -> bool:
    """Says whether a kernel should go row by row, with all of its weights in each core's cache."""
    return 4 * weight_bytes <= min(activation_bytes, cache_bytes * 4 // 5)


def footprint_of(written: Spans, read: Sequence[Optional[Spans]]) -> Optional[Footprint]:
    """Returns the finest footprint, or None if the loop does not write its result from the front to the back."""
    iterations = len(written[0])
    for slices in (count for count in range(_MOST_SLICES, 1, -1) if iterations % count == 0):
        firsts, ends = _merged(written, slices)
        size = int(ends[0])
        suits = size >= _LEAST_BYTES and size % _ALIGNMENT == 0
        places = size * np.arange(slices)
        if suits and (firsts >= places).all() and (ends <= places + size).all():
            merged = (_merged(spans, slices) if spans else ((), ()) for spans in read)
            return Footprint(slices, size, [[(int(a), int(b)) for a, b in zip(*spans)] for spans in merged])
    return None


def _merged(spans: Spans, slices: int) -> Spans:
    firsts, ends = spans
    return firsts.reshape(slices, -1).min(axis=1), ends.reshape(slices, -1).max(axis=1)
