"""Which unmeasured programs are worth a measurement: the paper's filter, and a random pick to compare it with."""

from __future__ import annotations

from typing import Dict, List, Protocol, Sequence

import numpy as np

REPRESENTATIVE_SHARE = 0.3  # beta of algorithm 1
BATCH = 128  # N of algorithm 1
_FEWEST = 4  # measurements of a task: fewer give too few pairs to rank


class Sampler(Protocol):
    def __call__(
        self, scores: np.ndarray, count: int, rng: np.random.Generator, chosen: Sequence[int] = ()
    ) -> List[int]:
        """Pick `count` positions in one task's pool, none of them already `chosen`."""


def share_budget(sizes: Sequence[int], ratio: float, rng: np.random.Generator) -> List[int]:
    """How many programs of each pool to measure: one budget, dealt evenly to as many tasks as it serves well."""
    budget = max(int(round(ratio * sum(sizes), 6)), 2)
    order = [task for task in rng.permutation(len(sizes)).tolist() if sizes[task]]
    served = max(budget // _FEWEST, 1)
    while sum(sizes[task] for task in order[:served]) < budget and served < len(order):
        served += 1
    turns = [task for turn in range(max(sizes, default=0)) for task in order[:served] if turn < sizes[task]]
    return np.bincount(np.array(turns[:budget], int), minlength=len(sizes)).tolist()


def pick_at_random(scores: np.ndarray, count: int, rng: np.random.Generator, chosen: Sequence[int] = ()) -> List[int]:
    return rng.permutation(np.setdiff1d(np.arange(len(scores)), chosen))[:count].tolist()


def pick_by_filter(scores: np.ndarray, count: int, rng: np.random.Generator, chosen: Sequence[int] = ()) -> List[int]:
    """Algorithm 1: from each random batch, first the most typical scores, then high ones far from those chosen."""
    free = np.array(pick_at_random(scores, len(scores), rng, chosen), int)
    count = min(count, len(free))
    if count <= 0:
        return []
    # Ranking scores have no scale or sign of their own.
    scaled = (scores - scores.min()) / (np.ptp(scores) or 1)
    picks: List[int] = []
    seen = 0
    for batch in np.array_split(free, -(-len(free) // BATCH)):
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


def _density(values: np.ndarray) -> np.ndarray:
    from scipy.stats import gaussian_kde

    return gaussian_kde(values)(values) if np.ptp(values) > 1e-9 else np.ones(len(values))


SAMPLERS: Dict[str, Sampler] = {"tkd": pick_by_filter, "random": pick_at_random}
