"""What a model learns from: each task's programs on one device, in memory or in the cache."""

from __future__ import annotations

from collections import Counter
from typing import Callable, Dict, List, NamedTuple, Optional, Sequence, Tuple

import numpy as np

from tkd_core.costmodel.bundle import ModelInfo
from tkd_core.hardware.device import Device
from tkd_core.records.logs import REPEATED, Record, by_task
from tkd_host.data.cache import Group, Shard, program_numbers

_BANDS = 4  # of latency, in a doubling
BALANCE = 0.75  # how far the bands' sizes are evened out, unless a recipe says otherwise

Features = Callable[[np.ndarray], np.ndarray]  # of the programs at some positions


class Examples(NamedTuple):
    """These are the programs of one task on one device, with their labels. Features are fetched when needed."""

    group: Group
    labels: np.ndarray  # the task's best latency over each program's
    features: Features
    crowds: np.ndarray  # for each program, how many have about its latency
    best: float  # latency, in seconds
    programs: np.ndarray  # a number for each, equal for records of one program
    head: int = 0  # of a model with several

    def rankable_part(self, positions: np.ndarray) -> List[Examples]:
        """Give the programs at `positions` as a list of one `Examples`, or of none if no two of them differ."""
        latencies = self.best / self.labels[positions]
        if len(np.unique(latencies)) < 2:
            return []
        return [
            examples_of(self.group, latencies, lambda some: self.features(positions[some]), self.programs[positions])
        ]

    def all_features(self) -> np.ndarray:
        """Fetch every program's features, as [program, row, column]."""
        return self.features(np.arange(len(self.labels)))

    def scored(self, scores: np.ndarray) -> Examples:
        """Put a teacher's scores, which are twice the logarithm of speed, in the place of measurements."""
        return examples_of(self.group, np.exp((scores.max() - scores).clip(max=60) / 2), self.features, self.programs)

    def draw(self, count: int, rng: np.random.Generator, balance: float = BALANCE) -> np.ndarray:
        """Draw the positions of `count` programs, or give all if there are no more.

        A log crowds near the best. With a `balance` of 1 every band of latency is as likely, and with 0 every program.
        """
        if len(self.labels) <= count:
            return np.arange(len(self.labels))
        # One from each equal slice of the chances, which repeats fewer programs than independent draws do.
        chances = np.cumsum(self.crowds**-balance).astype(np.float32)
        points = (np.arange(count) + rng.random(count)) / count * chances[-1]
        return np.searchsorted(chances, points.astype(np.float32)).clip(max=len(self.labels) - 1)


def examples_of(group: Group, latencies: np.ndarray, features: Features, programs: np.ndarray) -> Examples:
    """Label programs by their latencies."""
    labels = (latencies.min() / latencies).clip(1e-6).astype(np.float32)
    bands = (-np.log2(labels) * _BANDS).astype(int)
    crowds = np.bincount(bands).astype(np.int32)[bands]
    return Examples(group, labels, features, crowds, float(latencies.min()), programs)


def _in_memory(programs: Sequence[Record], latencies: np.ndarray, info: ModelInfo) -> Examples:
    first = programs[0]
    features = info.featurize([program.schedule for program in programs], first.device)
    return examples_of(Group.of(first), latencies, features.__getitem__, program_numbers(programs))


def measured_examples(records: Sequence[Record], info: ModelInfo) -> List[Examples]:
    """Turn records into examples in memory. A task that has nothing to rank is left out."""
    groups = [(group, np.array([record.latency for record in group])) for group in by_task(records)]
    return [_in_memory(group, latencies, info) for group, latencies in groups if np.ptp(latencies) > 0]


def unmeasured_examples(programs: Sequence[Record], info: ModelInfo) -> List[Examples]:
    """Turn unmeasured programs into examples for a teacher to score. Their labels say nothing."""
    groups: Dict[str, List[Record]] = {}
    for program in programs:
        groups.setdefault(program.task, []).append(program)
    return [_in_memory(group, np.ones(len(group)), info) for group in groups.values() if len(group) > 1]


def count_programs(examples: Sequence[Examples]) -> int:
    """Count the programs of all tasks."""
    return sum(len(task.labels) for task in examples)


class _Cached:
    """One task's programs, which may lie in several shards."""

    def __init__(self, pieces: Sequence[Tuple[Shard, np.ndarray]], shape: Tuple[int, ...]) -> None:
        entries = np.concatenate([own for _, own in pieces])
        owners = np.repeat(np.arange(len(pieces)), [len(own) for _, own in pieces])
        # One program with one latency, which an earlier file has too, is a copy of that record.
        measurements = entries["program"].astype(np.uint64) << np.uint64(32) | entries["latency"].view(np.uint32)
        _, firsts, kinds = np.unique(measurements, return_index=True, return_inverse=True)
        original = owners == owners[firsts][kinds]
        self.entries, self.copies = entries[original], int((~original).sum())
        self._shards = [shard for shard, _ in pieces]
        self._ends = np.cumsum(np.bincount(owners[original]))
        self._shape = shape

    def features(self, positions: np.ndarray) -> np.ndarray:
        features = np.empty((len(positions), *self._shape), np.float32)
        owners = np.searchsorted(self._ends, positions, side="right")
        for owner in np.unique(owners):
            own = owners == owner
            features[own] = self._shards[owner].read(self.entries[positions[own]], self._shape[0])
        return features


def cached_examples(shards: Sequence[Shard], info: ModelInfo, skipped: Optional[Counter[str]] = None) -> List[Examples]:
    """Turn shards into examples, whose features stay on disk.

    A task that has nothing to rank is left out. Copies of another shard's records are counted in `skipped`.
    """
    tasks: Dict[Tuple[Device, str], Tuple[Group, List[Tuple[Shard, np.ndarray]]]] = {}
    for shard in shards:
        entries = shard.entries()
        entries = entries[np.argsort(entries["group"], kind="stable")]
        ends = np.cumsum(np.bincount(entries["group"]))
        for group, own in zip(shard.summary.groups, np.split(entries, ends)):
            tasks.setdefault((group.device, group.task), (group, []))[1].append((shard, own))
    shape, examples = info.input_shape, []
    for key in list(tasks):
        group, pieces = tasks.pop(key)
        cached = _Cached(pieces, shape)
        if cached.copies and skipped is not None:
            skipped[REPEATED] += cached.copies
        if np.ptp(cached.entries["latency"]) > 0:
            examples.append(examples_of(group, cached.entries["latency"], cached.features, cached.entries["program"]))
    return examples
