"""How well scores rank measured programs."""

from __future__ import annotations

from typing import Callable, Dict, Iterable, List, Sequence, Tuple

import msgspec
import numpy as np

from tkd_core.errors import InputError
from tkd_core.hardware.device import Device
from tkd_core.records.logs import Record
from tkd_core.system.garbage import without_collection

POOL, SUBSET, SUBSETS = 128, 64, 50

Scorer = Callable[[Sequence[Record]], np.ndarray]


class Evaluation(msgspec.Struct, frozen=True):
    """`tkd eval` prints these figures. Each is better the nearer it is to 1, but for the counts."""

    top1: float  # a subset's best latency over that of the program with the highest score
    top5: float
    tau: float  # Kendall's, over the pool
    weighted_top1: float  # equation 6: summed latencies, so that slow tasks weigh more
    weighted_top5: float
    tasks: int
    seen_tasks: int = 0  # of those, how many the model was trained on
    pairwise: float = 0.0  # the share of a pool's pairs that the scores put in the right order


@without_collection()
def pools(records: Iterable[Record]) -> List[List[Record]]:
    """Take each task's first distinct programs. A log's later ones crowd near the best, where any pick looks good."""
    found: Dict[Tuple[Device, str], Dict[bytes, Record]] = {}
    for record in records:
        pool = found.setdefault((record.device, record.task), {})
        if record.latency and not record.throttled and len(pool) < POOL:
            pool.setdefault(record.identity, record)
    return [list(pool.values()) for pool in found.values() if len(pool) > 1]


def evaluate(score: Scorer, records: Iterable[Record], seed: int = 0) -> Evaluation:
    """Measure how well a scoring function ranks each task's pool."""
    return evaluate_scores(
        ((score(pool), np.array([record.latency for record in pool])) for pool in pools(records)), seed
    )


def pairwise_accuracy(scores: np.ndarray, latencies: np.ndarray) -> float:
    """Give the share of pairs of different latency that the scores put in order. Equal scores are half right."""
    agreement = np.sign(scores[:, None] - scores)[latencies[:, None] < latencies]
    return float(1 + agreement.mean()) / 2 if agreement.size else 0.5


def evaluate_scores(scored: Iterable[Tuple[np.ndarray, np.ndarray]], seed: int = 0) -> Evaluation:
    """Compute the figures from each pool's scores and latencies."""
    from scipy.stats import kendalltau

    rng = np.random.default_rng(seed)
    latencies, taus, pairs = [], [], []  # the first is [task, subset, (best, best of the top 1, best of the top 5)]
    for scores, measured in scored:
        subsets = [rng.permutation(len(scores))[:SUBSET] for _ in range(SUBSETS)]
        ranked = [measured[subset[np.argsort(-scores[subset], kind="stable")]] for subset in subsets]
        latencies.append([(order.min(), order[0], order[:5].min()) for order in ranked])
        taus.append(np.nan_to_num(kendalltau(scores, -measured)[0]))
        pairs.append(pairwise_accuracy(scores, measured))
    if not taus:
        raise InputError("no task in these logs has two measured programs; give a log of a longer run")
    best, *picked = np.moveaxis(np.array(latencies), 2, 0)
    top1, top5 = (float((best / top).mean()) for top in picked)
    weighted_top1, weighted_top5 = (float(best.sum() / top.sum()) for top in picked)
    tau, pairwise = float(np.mean(taus)), float(np.mean(pairs))
    return Evaluation(top1, top5, tau, weighted_top1, weighted_top5, len(taus), pairwise=pairwise)
