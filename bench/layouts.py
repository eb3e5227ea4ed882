"""Does a GPU cost model carry over to other layouts? It ranks each tuned schedule of a log among random ones.

Made for the ResNet-18 logs of TVM's tutorial, which are NHWC, batch 1, fused and partly Winograd, and hold one
tuned schedule a task. A random one keeps its sketch, and draws the tiles and the unrolling as Ansor does.
"""

from __future__ import annotations

import argparse
import random
from functools import lru_cache
from pathlib import Path
from typing import Dict, List

import numpy as np

from tkd_agent.predictor import Predictor
from tkd_core.costmodel.bundle import SHIPPED_STUDENTS
from tkd_core.features.columns import ELEMENT_BYTES
from tkd_core.features.gpu_batch import Batch
from tkd_core.ir.ansor import AnsorSchedule, parse_steps
from tkd_core.ir.schedule import S1, S4
from tkd_core.records.logs import Record
from tkd_host.data.logs import stream_records

RIVALS = 100
_UNROLLINGS, _MOST_VIRTUAL_THREADS, _LONGEST_INNERMOST = (0, 16, 64, 512, 1024), 8, 64


@lru_cache(maxsize=None)
def _factorings(extent: int, count: int) -> List[List[int]]:
    """Every choice of `count` inner factors."""
    if not count:
        return [[]]
    divisors = [divisor for divisor in range(1, extent + 1) if extent % divisor == 0]
    return [[first, *rest] for first in divisors for rest in _factorings(extent // first, count - 1)]


def _draw(record: Record, rng: random.Random) -> AnsorSchedule:
    steps = [list(step) for step in record.steps]
    for step in steps:
        if step[0] == "SP" and len(step[4]) > 1:
            step[4] = rng.choice(_factorings(step[3], len(step[4])))
        elif step[0] == "PR":
            step[3] = f"auto_unroll_max_step${rng.choice(_UNROLLINGS)}"
    return parse_steps(steps, record.computation)


def _rivals(record: Record, rng: random.Random) -> List[AnsorSchedule]:
    """Only programs within the limits that Ansor and TVM's verifier hold them to."""
    device = record.device
    found: List[AnsorSchedule] = []
    while len(found) < RIVALS:
        drawn = [_draw(record, rng) for _ in range(RIVALS)]
        batch = Batch([next(kernel for kernel in each.kernels if kernel.operation) for each in drawn], device)
        valid = (device.warp <= batch.threads) & (batch.threads <= device.max_threads)
        valid &= batch.fetched.sum(axis=1) * ELEMENT_BYTES <= device.shared_bytes
        valid &= (batch.level[:, S1] <= _MOST_VIRTUAL_THREADS) & (batch.factors[..., S4].max(1) <= _LONGEST_INNERMOST)
        found += [each for each, fits in zip(drawn, valid) if fits]
    return found[:RIVALS]


def shares_beaten(predictor: Predictor, log: str, seed: int = 0) -> Dict[str, float]:
    """For each task that has a tiled nest: the share of random schedules that score below the tuned one."""
    rng, shares = random.Random(seed), {}
    for record in stream_records(log):
        if record.computation:
            tuned, *rivals = predictor.score([record.schedule, *_rivals(record, rng)], record.device)
            shares[record.task] = float(np.mean(tuned > np.array(rivals)))
    return shares


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("logs", nargs="+", metavar="[NAME=]PATH")
    parser.add_argument("--model", type=Path, default=SHIPPED_STUDENTS["gpu"], help="(default: the shipped student)")
    arguments = parser.parse_args()
    for log in arguments.logs:
        shares = np.array(list(shares_beaten(Predictor(arguments.model), log).values()))
        print(
            f"{log}: the tuned schedule beats a median {np.median(shares):.0%} of {RIVALS} random ones, "
            f"at least {shares.min():.0%}, and over 90% in {(shares > 0.9).sum()} of {len(shares)} tasks"
        )


if __name__ == "__main__":
    main()
