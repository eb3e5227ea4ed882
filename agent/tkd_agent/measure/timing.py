"""How often to time something before believing the figure."""

from __future__ import annotations

import math
import statistics
import time
from typing import Callable, Dict, List, Mapping, Sequence

Reading = Callable[[], float]  # seconds a call

# Before each turn of an interleaved timing, how far behind the leader a program may be and still take it.
_MARGINS = (2.0, 1.5, 1.25, 1.15, 1.1, 1.1, 1.05, 1.05, 1.05, 1.03, 1.03, 1.03, 1.03, 1.03)
_STALL_SECONDS = 0.02  # what fresh pages, or a core that is taken away, may add to one call
_FEWEST_TURNS, _TURNS = 3, 7
_REFERENCE_TURNS = 7
_MOST_SECONDS = 0.6
_FAR_BEHIND = 5  # times the quickest


def interleave(samplers: Sequence[Reading]) -> List[List[float]]:
    """The samplers take turns, and only those near the lead go on. The first is the reference, and stays a while.

    The machine's drift from turn to turn is divided out, so that those which dropped out compare with the rest.
    That never takes a cost below a real reading of the same program.
    """
    cold = [sample() for sample in samplers]
    hopeless = [first > 2 * _MARGINS[0] * min(cold) + _STALL_SECONDS for first in cold]
    costs = [[first if slow else min(first, sample())] for first, slow, sample in zip(cold, hopeless, samplers)]
    end = time.perf_counter() + _MOST_SECONDS
    running = list(range(len(samplers)))
    for turns, margin in enumerate(_MARGINS, 1):
        medians = {n: statistics.median(costs[n]) for n in running}
        limit = margin * min(medians.values())
        running = [n for n in running if medians[n] <= limit or (n == 0 and turns < _REFERENCE_TURNS)]
        if (turns >= _REFERENCE_TURNS and len(running) == 1) or (turns >= _FEWEST_TURNS and time.perf_counter() > end):
            break
        turn = {n: samplers[n]() for n in running}
        # Two programs cannot tell a drift from a stall of one of them, so the milder change counts.
        changes = sorted((cost / medians[n] for n, cost in turn.items()), key=lambda change: abs(math.log(change)))
        drift = statistics.median(changes) if len(changes) > 2 else changes[0]
        for n, cost in turn.items():
            costs[n].append(max(cost / drift, min(cost, *costs[n])))
    return costs


def take_turns(samplers: Sequence[Reading]) -> List[List[float]]:
    """Takes as many samples of each as of the others, after a cold one that does not count."""
    turns = [[sample() for sample in samplers]]
    end = time.perf_counter() + _MOST_SECONDS
    while len(turns) <= _FEWEST_TURNS or (len(turns) <= _TURNS and time.perf_counter() < end):
        turns.append([sample() for sample in samplers])
    return [list(costs) for costs in zip(*turns[1:])]


def time_in_turn(calls: Mapping[str, Callable[[], object]], seconds: float = 2.0, turns: int = 5) -> Dict[str, float]:
    """Returns the median seconds of each call. They take turns, so that drift treats them alike.

    One that is slow and far behind, as a network with no schedules is, drops out after its first call.
    """

    def timed(call: Callable[[], object]) -> float:
        start = time.perf_counter()
        call()
        return time.perf_counter() - start

    cold = {name: timed(call) for name, call in calls.items()}
    limit = max(_FAR_BEHIND * min(cold.values()), seconds / turns)
    costs: Dict[str, List[float]] = {name: [] for name in calls if cold[name] <= limit}
    for name in list(costs) * turns:
        time.sleep(0.06)  # the last runtime's threads stop spinning
        calls[name]()
        end = time.perf_counter() + seconds / turns / len(calls)
        for _ in range(100):
            costs[name].append(timed(calls[name]))
            if time.perf_counter() > end:
                break
    return {name: statistics.median(costs.get(name, [cold[name]])) for name in calls}
