"""Chooses which kernels run as a chain, and which slices of each a band needs.

Each core takes neighbouring bands, and keeps what the next band needs of the last. So only its first band computes
anything twice.
"""

from __future__ import annotations

import math
from typing import Dict, List, NamedTuple, Optional, Sequence, Tuple

import numpy as np

from tkd_agent.bands.footprint import Footprint
from tkd_agent.graph.executable import Executable, Step

_LONGEST = 12  # kernels
_BANDS_EACH = 8  # for each core, if the slices allow it, so that a core that is behind can be helped
_SHARE_OF_CACHE = 0.6  # for a chain's weights and windows; the rest is for its inputs and its result on their way
# Costs are counted in bytes that a core fetches from beyond its own cache. These ratios are alike from a Pi to a Xeon.
_OPERATIONS_A_BYTE = 12
_NEAR = 0.25  # the cost of a byte that is in the core's own cache
_MEETING = 32 << 10  # the cost for which the cores wait for each other after a kernel


class Link(NamedTuple):
    """One kernel of a chain. A window is the first slice that a band needs of its result, and the end."""

    footprint: Footprint
    windows: List[Tuple[int, int]]

    @property
    def window_bytes(self) -> int:
        return self.footprint.slice_bytes * max(end - first for first, end in self.windows)


class Chain(NamedTuple):
    """Some neighbouring steps. Only the last one's result is ever whole: the others are windows in a core's scratch."""

    first: int
    links: List[Link]

    @property
    def end(self) -> int:
        return self.first + len(self.links)


def find_chains(executable: Executable, cores: int, cache_bytes: int) -> List[Chain]:
    """Returns the chains that save the most in all, for cores that each have so much cache."""
    planner = _Planner(executable, cores, cache_bytes)
    best: List[Tuple[float, List[Chain]]] = [(0, [])]  # for the steps before each position
    for end in range(1, len(executable.steps) + 1):
        best.append(best[-1])
        for first in range(end - 2, max(end - _LONGEST, 0) - 1, -1):
            if not planner.may_chain(first, end):
                break
            if chain := planner.chain(first, end):
                saving, earlier = best[first]
                best[end] = max(
                    best[end], (saving + planner.saving(chain), [*earlier, chain]), key=lambda each: each[0]
                )
    return best[-1][1]


def as_one_step(steps: Sequence[Step]) -> Step:
    """Returns a chain's steps as the memory plan sees them."""
    inner = {tensor for step in steps for tensor in step.outputs}
    return steps[-1]._replace(inputs=[tensor for step in steps for tensor in step.inputs if tensor not in inner])


class _Planner:
    def __init__(self, executable: Executable, cores: int, cache_bytes: int) -> None:
        self._steps, self._tensors, self._cores, self._cache = executable.steps, executable.tensors, cores, cache_bytes
        self._last_reader = {tensor: number for number, step in enumerate(self._steps) for tensor in step.inputs}
        self._last_reader.update((tensor, len(self._steps)) for _, tensor in executable.outputs)

    def _footprint(self, number: int) -> Optional[Footprint]:
        code = self._steps[number].code
        return code.footprint if code else None

    def may_chain(self, first: int, end: int) -> bool:
        """Every kernel can run in slices, and nothing after the chain reads what passes inside it."""
        inner = (self._steps[number].outputs[0] for number in range(first, end - 1))
        in_slices = all(map(self._footprint, range(first, end)))
        return in_slices and all(self._last_reader.get(tensor, end) < end for tensor in inner)

    def chain(self, first: int, end: int) -> Optional[Chain]:
        """Returns the chain with the highest bands that fit the cache, if any do."""
        last = self._footprint(end - 1)
        assert last
        weights = {
            tensor for step in self._steps[first:end] for tensor in step.inputs if self._tensors[tensor].constant
        }
        room = _SHARE_OF_CACHE * self._cache - sum(self._tensors[tensor].size for tensor in weights)
        bands = _BANDS_EACH * self._cores
        while room > 0:
            chain = Chain(first, self._links(first, end, min(bands, last.slices)))
            if sum(link.window_bytes for link in chain.links[:-1]) <= room:
                return chain
            if bands >= last.slices:
                break
            bands *= 2
        return None

    def _links(self, first: int, end: int, bands: int) -> List[Link]:
        """Goes backwards from the last kernel's bands. Both ends of a kernel's windows only ever move forwards."""
        links: List[Link] = []
        needed: Dict[int, List[np.ndarray]] = {}  # by tensor: for each of its readers, the bytes that each band reads
        for number in reversed(range(first, end)):
            step, footprint = self._steps[number], self._footprint(number)
            assert footprint
            if links:
                spans = np.array(needed[step.outputs[0]])
                firsts = np.minimum.accumulate(spans[..., 0].min(axis=0)[::-1])[::-1] // footprint.slice_bytes
                ends = -(-np.maximum.accumulate(spans[..., 1].max(axis=0)) // footprint.slice_bytes)
                ends = np.clip(ends, 1, footprint.slices)
                firsts = np.minimum(firsts, ends - 1)
            else:
                edges = footprint.slices * np.arange(bands + 1) // bands
                firsts, ends = edges[:-1], edges[1:]
            windows = list(zip(firsts.tolist(), ends.tolist()))
            for tensor, reads in zip(step.inputs, footprint.reads):
                whole = [(0, self._tensors[tensor].size)] * bands
                needed.setdefault(tensor, []).append(np.array(_spans(reads, windows) if reads else whole))
            links.append(Link(footprint, windows))
        return links[::-1]

    def saving(self, chain: Chain) -> float:
        """Returns how much less the cores fetch and wait, less what they compute twice, move, and leave uneven."""
        steps, bands = self._steps[chain.first : chain.end], len(chain.links[0].windows)
        uneven = math.ceil(bands / self._cores) * self._cores / bands - 1 + 0.5 * (self._cores - 1) / bands
        saving = 0.0
        for step, (footprint, windows) in zip(steps, chain.links):
            size = self._tensors[step.outputs[0]].size
            work = step.label.operations / _OPERATIONS_A_BYTE + _NEAR * size
            kept = sum(max(end - first, 0) for (_, end), (first, _) in zip(windows, windows[1:])) / footprint.slices
            restarts = self._cores if self._cores > 1 else 0  # each other core's first band, and one that is taken over
            saving -= work * (uneven + restarts * kept / bands) + _NEAR * size * kept
            if step is not steps[-1]:
                saving += _MEETING + 2 * size * self._share_that_spills(size)
        return saving

    def _share_that_spills(self, size: int) -> float:
        """A tensor shares the caches with the one that it is made from."""
        return min(size / (self._cores * self._cache / 2), 1) ** 2


def _spans(reads: List[Tuple[int, int]], windows: List[Tuple[int, int]]) -> List[Tuple[int, int]]:
    return [(min(a for a, _ in reads[first:end]), max(b for _, b in reads[first:end])) for first, end in windows]
