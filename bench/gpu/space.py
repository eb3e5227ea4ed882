"""What the GPU's tilings hold of the public records, how many they are beside Ansor's programs, and what they omit.

A measured program is matched to the tiling with the same blocks, virtual threads, threads and thread tile on every
spatial axis, the same chunk of every reduction, and the same class of unrolling. The last table weighs the rest.
"""

from __future__ import annotations

import itertools
import math
import statistics
from collections import defaultdict
from functools import lru_cache
from typing import Any, Callable, Dict, List, Optional, Tuple

import numpy as np
from tqdm import tqdm

import logs
from gpu_schedules import measured, space_of
from tkd_agent.search.spaces.gpu.space import TiledGpuSpace
from tkd_agent.search.spaces.gpu.tilings import THREADS, UNROLLS, VECTORS, VIRTUAL, Tiling
from tkd_agent.search.spaces.nests import Factors, divisors
from tkd_core.records.logs import Record

_NEAR, _GOOD = 1.05, 1.3  # times a log's best latency
_SAMPLES, _HITS, _MOST_SAMPLES = 4000, 100, 400_000
_ANSOR_CHOICES = 5 * 4 * 4  # its unrollings, and its vectors of up to 16 bytes for each operand
_OUR_CHOICES = list(itertools.product(UNROLLS, VECTORS, (True, False)))
_INNERMOST = 64  # Ansor's limit


@lru_cache(maxsize=None)
def splits(extent: int, levels: int) -> List[Factors]:
    if levels == 1:
        return [(extent,)]
    return [(first, *rest) for first in divisors(extent) for rest in splits(extent // first, levels - 1)]


def count(axes: List[List[Factors]], programs: Callable[[Tuple[Factors, ...]], int]) -> float:
    """Estimates a space's size from uniform samples of the ways to split its axes, each of which has some programs."""
    rng = np.random.default_rng(0)
    counts: List[int] = []
    while np.count_nonzero(counts) < _HITS and len(counts) < _MOST_SAMPLES:
        counts += map(programs, zip(*([ways[n] for n in rng.integers(len(ways), size=_SAMPLES)] for ways in axes)))
    return math.prod(map(len, axes)) * statistics.fmean(counts)


def sizes(space: TiledGpuSpace) -> Tuple[float, float]:
    """Counts Ansor's programs that keep to the device's limits, and then the tilings' distinct kernels."""
    tilings, device = space.tilings, space.tilings.device

    def launches(factors: Tuple[Factors, ...]) -> bool:
        tiling = Tiling(tuple((*each[:-2], each[-2] * each[-1]) for each in factors), 0, 1)
        has_threads = device.warp <= tilings.level(tiling, THREADS) <= device.max_threads
        is_small = has_threads and tilings.level(tiling, VIRTUAL) <= device.warp // 4
        return is_small and tilings.shared_bytes(tiling) <= device.shared_bytes

    def kernels(factors: Tuple[Factors, ...]) -> int:
        if not space.survives_pruning(Tiling(factors, 0, 1)):
            return 0
        return len(set(map(space.canonical_key, filter(space.holds, (Tiling(factors, *c) for c in _OUR_CHOICES)))))

    levels = [5 if axis < tilings.rank else 3 for axis in range(len(tilings.extents))]
    theirs = [[way for way in splits(*axis) if way[-1] <= _INNERMOST] for axis in zip(tilings.extents, levels)]
    ours = [splits(extent, level - 1) for extent, level in zip(tilings.extents, levels)]
    return _ANSOR_CHOICES * count(theirs, launches), count(ours, kernels)


def nearest_held(space: TiledGpuSpace, records: List[Record]) -> float:
    """Returns the latency of the fastest program that the space holds, over the log's best."""
    ranked = sorted(records, key=lambda record: record.latency or 0)
    held = next((r for r in ranked if (tiling := space.read(r.program)) and space.holds(tiling)), None)
    return (held.latency or 0) / (ranked[0].latency or 1) if held else math.inf


def choices(record: Record) -> Dict[str, Any]:
    splits = [step[4] for step in record.steps if step[0] == "SP"]
    tiles = [lengths for lengths in splits if len(lengths) > 1]
    return {
        "tiles": tuple((*lengths[:-2], lengths[-2] * lengths[-1]) for lengths in tiles),
        "the order of a thread's loops": tuple(lengths[-1] for lengths in tiles),
        "the vectors of the copies": tuple(lengths[0] for lengths in splits if len(lengths) == 1),
        "the unrolling": next(step[3] for step in record.steps if step[0] == "PR"),
    }


def effect(records: List[Record], choice: str) -> Optional[float]:
    """Returns the mean logarithm of the ratio within pairs of good programs that differ in one choice alone."""
    groups: Dict[Any, Dict[Any, float]] = defaultdict(dict)
    for record in records:
        made = choices(record)
        if max(made["the vectors of the copies"]) <= max(VECTORS):
            own = made.pop(choice)
            groups[tuple(made.values())].setdefault(own, record.latency or 0)
    best = min(record.latency or 0 for record in records)
    good = (group.values() for group in groups.values() if min(group.values()) < _GOOD * best)
    ratios = [abs(math.log(a / b)) for latencies in good for a, b in itertools.combinations(latencies, 2)]
    return statistics.mean(ratios) if ratios else None


def main() -> None:
    given = logs.parser(__doc__).parse_args()
    varied = ["the unrolling", "the order of a thread's loops", "the vectors of the copies"]
    effects: Dict[str, List[str]] = {choice: [] for choice in varied}
    print("| GPU | Tasks | With a program within 5% | Ansor's programs | Tilings | Times fewer: median | least |")
    for gpu in logs.GPUS:
        tasks = [records for file in logs.files(given.records, [gpu], [given.fold]) if (records := measured(file))]
        spaces = [space_of(records[0]) for records in tasks]
        near = sum(nearest_held(space, records) <= _NEAR for space, records in zip(spaces, tasks))
        theirs, ours = np.array([sizes(space) for space in tqdm(spaces, gpu, leave=False, disable=None)]).T
        counts = f"{np.median(theirs):.1e} | {np.median(ours):.1e} | {np.median(theirs / ours):.0f}"
        print(f"| {gpu} | {len(tasks)} | {near} ({near / len(tasks):.0%}) | {counts} | {min(theirs / ours):.0f} |")
        for choice, cells in effects.items():
            found = [each for records in tasks if (each := effect(records, choice)) is not None]
            cells.append(f"{math.exp(statistics.mean(found)) - 1:.0%}")
    print(f"\n| Two good programs that differ only in | {' | '.join(logs.GPUS)} |")
    for choice, cells in effects.items():
        print(f"| {choice} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
