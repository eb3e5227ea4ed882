"""Which unmeasured programs are worth a measurement: the paper's filter, TCL's sampler, and a random pick."""

from __future__ import annotations

import math
from collections import Counter
from typing import Dict, List, NamedTuple, Protocol, Sequence

import numpy as np

REPRESENTATIVE_SHARE = 0.3  # beta of algorithm 1
BATCH = 128  # N of algorithm 1
SETTLED_VARIATION = 0.05  # a coefficient of variation
_FEWEST = 4  # measurements of a task: fewer give too few pairs to rank


class Picker(Protocol):
    """An adapting job calls its picker for each task in each round, with the student's scores of the task's pool."""

    def __call__(
        self, scores: np.ndarray, count: int, rng: np.random.Generator, chosen: Sequence[int] = ()
    ) -> List[int]:
        """Pick `count` positions in one task's pool, none of them already `chosen`."""


class Sampler(NamedTuple):
    """A sampler deals the budget among the tasks once, and then picks each task's programs, round by round."""

    pick: Picker
    by_kind: bool = False  # each kind of operator gets its share of the budget

    def quotas(self, sizes: Sequence[int], kinds: Sequence[str], ratio: float, rng: np.random.Generator) -> List[int]:
        """Say how many programs of each task's pool to measure, given the pools' sizes and kinds of operator."""
        budget = max(int(round(ratio * sum(sizes), 6)), 2)
        return _deal_by_kind(sizes, kinds, budget, rng) if self.by_kind else _deal(sizes, budget, rng)


def _deal_by_kind(sizes: Sequence[int], kinds: Sequence[str], budget: int, rng: np.random.Generator) -> List[int]:
    """Deal the budget in proportion to each kind's tasks, as far as their pools reach."""
    members = [[task for task, own in enumerate(kinds) if own == kind] for kind in sorted({*kinds})]
    claims = sorted(
        ((turn + 0.5) / len(tasks), kind)
        for kind, tasks in enumerate(members)
        for turn in range(sum(sizes[task] for task in tasks))
    )
    shares, quotas = Counter(kind for _, kind in claims[:budget]), np.zeros(len(sizes), int)
    for kind, tasks in enumerate(members):
        quotas[tasks] = _deal([sizes[task] for task in tasks], shares[kind], rng)
    return quotas.tolist()


def _deal(sizes: Sequence[int], budget: int, rng: np.random.Generator) -> List[int]:
    """Deal the budget evenly, to as many tasks as it serves well."""
    order = [task for task in rng.permutation(len(sizes)).tolist() if sizes[task]]
    served = max(budget // _FEWEST, 1)
    while sum(sizes[task] for task in order[:served]) < budget and served < len(order):
        served += 1
    turns: List[int] = []  # the served tasks, round and round, each until its pool runs out
    for turn in range(max(sizes, default=0)):
        turns += [task for task in order[:served] if turn < sizes[task]]
    return np.bincount(np.array(turns[:budget], int), minlength=len(sizes)).tolist()


def pick_at_random(scores: np.ndarray, count: int, rng: np.random.Generator, chosen: Sequence[int] = ()) -> List[int]:
    """Pick with no regard to the scores."""
    return rng.permutation(np.setdiff1d(np.arange(len(scores)), chosen))[:count].tolist()


def pick_by_filter(scores: np.ndarray, count: int, rng: np.random.Generator, chosen: Sequence[int] = ()) -> List[int]:
    """Pick by algorithm 1: from each random batch, the most typical scores, then high ones far from those chosen."""
    free = np.array(pick_at_random(scores, len(scores), rng, chosen), int)
    count = min(count, len(free))
    if count <= 0:
        return []
    scaled = to_unit(scores)
    picks: List[int] = []
    seen = 0
    for batch in np.array_split(free, math.ceil(len(free) / BATCH)):
        seen += len(batch)
        quota = count * seen // len(free) - len(picks)
        typical = np.argsort(-_density(scaled[batch]), kind="stable")[: round(quota * REPRESENTATIVE_SHARE)]
        picks += batch[typical].tolist()
        rest = np.delete(batch, typical)
        for _ in range(quota - len(typical)):
            # 1 is the largest distance there is, and stands in while nothing is chosen.
            distance = np.abs(scaled[rest, None] - scaled[[*chosen, *picks]]).min(axis=1, initial=1)
            best = np.argmax(scaled[rest] * distance)
            picks.append(int(rest[best]))
            rest = np.delete(rest, best)
    return picks


def pick_by_rdu(scores: np.ndarray, count: int, rng: np.random.Generator, chosen: Sequence[int] = ()) -> List[int]:
    """Pick one by one the highest score x distance + uncertainty, which is the chosen scores' variance with it."""
    free, taken = pick_at_random(scores, len(scores), rng, chosen), list(chosen)
    for _ in range(min(count, len(free))):
        candidates, known = (to_unit(scores)[positions] for positions in (free, taken))
        distance = np.abs(candidates[:, None] - known).min(axis=1, initial=1)
        uncertainty = np.column_stack([np.tile(known, (len(free), 1)), candidates]).var(axis=1)
        taken.append(free.pop(int(np.argmax(candidates * distance + uncertainty))))
    return taken[len(chosen) :]


def to_unit(scores: np.ndarray) -> np.ndarray:
    """Scale scores to run from 0 to 1, because ranking scores have no scale or sign of their own."""
    return (scores - scores.min()) / (np.ptp(scores) or 1)


def has_settled(predictions: Sequence[np.ndarray]) -> bool:
    """Say whether a pool's scores vary little from student to student. Moses then ends the task's measurements."""
    scaled = np.array(list(map(to_unit, predictions)))
    return len(scaled) > 1 and bool(scaled.std(axis=0).mean() <= SETTLED_VARIATION * scaled.mean())


def _density(values: np.ndarray) -> np.ndarray:
    """A Gaussian kernel with Scott's bandwidth. SciPy has one, and would double the size of a board's install."""
    if np.ptp(values) <= 1e-9:
        return np.ones(len(values))
    width = values.std(ddof=1) * len(values) ** -0.2
    return np.exp(-0.5 * ((values[:, None] - values) / width) ** 2).mean(axis=1) / (width * np.sqrt(2 * np.pi))


SAMPLERS: Dict[str, Sampler] = {
    "tkd": Sampler(pick_by_filter),
    "random": Sampler(pick_at_random),
    "rdu": Sampler(pick_by_rdu, by_kind=True),
}
