"""How often to time something before believing the figure."""

from __future__ import annotations

import math
import statistics
import time
from typing import Callable, Dict, List, Mapping, Optional

CLEARLY_SLOW = 2.5  # times the task's best
LIKELY_BEST = 1.1
FIRM = 0.01  # standard error of the median, over the median
_SAMPLE_SECONDS = 0.002
_COLD_START_SECONDS = 0.002  # what waking threads and touching fresh pages may add to a first call
_MOST_SAMPLES, _MOST_SECONDS = 31, 0.25

Sampler = Callable[[int, int], List[float]]  # (calls in a sample, samples) -> seconds a call


def time_program(first_call: float, sample: Sampler, best: Optional[float]) -> List[float]:
    """A clearly slow program is timed once, a middling one three times, and a likely best until it is firm."""
    best = best or math.inf
    if first_call > CLEARLY_SLOW * best + _COLD_START_SECONDS:
        return [first_call]
    # A cold call overstates a short program many times over.
    warm = first_call if first_call > 4 * _SAMPLE_SECONDS else sample(1, 1)[0]
    if warm > CLEARLY_SLOW * best and warm > _SAMPLE_SECONDS / 10:
        return [warm]
    calls = math.ceil(_SAMPLE_SECONDS / max(warm, 1e-6))
    costs = sample(calls, 3)
    while (
        statistics.median(costs) < LIKELY_BEST * best
        and not _is_firm(costs)
        and len(costs) < _MOST_SAMPLES
        and sum(costs) * calls < _MOST_SECONDS
    ):
        costs += sample(calls, 4)
    return costs


def _is_firm(costs: List[float]) -> bool:
    median = statistics.median(costs)
    deviation = 1.48 * statistics.median(abs(cost - median) for cost in costs)
    return len(costs) >= 7 and 1.25 * deviation / math.sqrt(len(costs)) <= FIRM * median


def time_in_turn(calls: Mapping[str, Callable[[], object]], seconds: float = 4.0, turns: int = 5) -> Dict[str, float]:
    """Median seconds of each call. They take turns, so that a machine that drifts treats them alike."""
    costs: Dict[str, List[float]] = {name: [] for name in calls}
    for _ in range(turns):
        for name, call in calls.items():
            time.sleep(0.06)  # the last runtime's threads stop spinning
            call()
            end = time.perf_counter() + seconds / turns / len(calls)
            for _ in range(100):
                start = time.perf_counter()
                call()
                costs[name].append(time.perf_counter() - start)
                if time.perf_counter() > end:
                    break
    return {name: statistics.median(found) for name, found in costs.items()}
