"""Where the network's time is, and how much tuning could still save: which algorithms lead, and which tasks pay."""

from __future__ import annotations

import math
from typing import Callable, Dict, Iterator, List, Mapping, Optional, Tuple, Union

from tkd_agent.engines.protocol import Algorithm, Extraction, FixedKernel, Task
from tkd_agent.search.roofline import Peak
from tkd_agent.search.task_state import TaskState

_NEAR_PEAK = 1.1  # times the floor, which is about as near as a real program gets
_RIVAL, _FINALIST = 1.15, 1.3  # times the leading algorithm's time
_RIVAL_TRIALS = 14  # that any algorithm gets which could lead
_PROVED = 24  # trials before a floor, which is an estimate, may end a task
_CONVERGED = 28  # trials with no progress
_NEGLIGIBLE = 0.001  # of the network's time


def kernels_of(algorithm: Algorithm) -> Iterator[Tuple[str, int]]:
    """Yields the key of each task and fixed kernel, with how often the algorithm runs it."""
    yield from algorithm.tasks.items()
    yield from algorithm.fixed_kernels.items()


class TaskScheduler:
    """Answers where the next trials should go, from the state of the search as it is when asked.

    `measured` gives the seconds of a task's winner or of a fixed kernel, if it has been timed.
    """

    def __init__(
        self,
        extraction: Extraction,
        states: Mapping[str, TaskState],
        peak: Peak,
        measured: Callable[[str], Optional[float]],
    ) -> None:
        self._groups, self._states, self._peak, self._measured = extraction.groups, states, peak, measured
        kernels: List[Union[Task, FixedKernel]] = [*extraction.tasks, *extraction.fixed_kernels]
        self._kernels = {kernel.key: kernel for kernel in kernels}

    def expected_seconds(self, key: str) -> float:
        """Returns a kernel's measured time, or else a guess. It is infinite for one that only ever failed."""
        seconds = self._measured(key)
        if seconds is not None:
            return seconds
        failed = key in self._states and self._states[key].trials and self._states[key].exhausted
        return math.inf if failed else self._peak.guess(self._kernels[key])

    def _hoped(self, key: str) -> float:
        """Returns the least that more tuning could make of a kernel's time."""
        state, expected = self._states.get(key), self.expected_seconds(key)
        fixed = state is None or state.exhausted
        return expected if fixed else min(expected, _NEAR_PEAK * self._peak.floor(self._kernels[key]))

    def expected(self, algorithm: Algorithm) -> float:
        return sum(count * self.expected_seconds(key) for key, count in kernels_of(algorithm))

    def is_timed(self, key: str) -> bool:
        return self._measured(key) is not None

    def is_measured(self, algorithm: Algorithm) -> bool:
        return all(self.is_timed(key) for key, _ in kernels_of(algorithm))

    def leader(self, group: str) -> Algorithm:
        """Returns the algorithm that is now expected to be the fastest for a layer group."""
        return min(self._groups[group], key=self.expected)

    @property
    def seconds(self) -> float:
        """This is the expected time of all the layers that there is anything to decide about."""
        return sum(filter(math.isfinite, (self.expected(self.leader(group)) for group in self._groups)))

    def contenders(self, group: str) -> List[Tuple[Algorithm, float]]:
        """Lists the leader and the algorithms that could still beat it, each with the most that it could save."""
        leader = self.leader(group)
        lead, found = self.expected(leader), []
        for algorithm in self._groups[group]:
            saving = lead - sum(count * self._hoped(key) for key, count in kernels_of(algorithm))
            young = any(self._states[key].trials < _RIVAL_TRIALS for key in algorithm.tasks)
            close = young or self.expected(algorithm) < _RIVAL * lead
            if algorithm is leader or (self.is_measured(leader) and saving > 0.05 * lead and close):
                found.append((algorithm, saving))
        return found

    def finalists(self, group: str) -> List[Algorithm]:
        """Lists the tuned algorithms that may be the fastest. With none, it gives the best that needs no search."""
        algorithms = sorted(self._groups[group], key=self.expected)
        tuned = [each for each in algorithms if all(self._states[key].has_run for key in each.tasks)]
        if not tuned:
            tiled = [each for each in algorithms if all(self._states[key].task.tiled for key in each.tasks)]
            return (tiled or algorithms)[:1]
        limit = _FINALIST * min(map(self.expected, filter(self.is_measured, tuned)), default=0)
        return [each for each in tuned if self.expected(each) <= limit or not self.is_measured(each)]

    def savings(self) -> Dict[str, float]:
        """Gives each task of a contender the seconds that more trials could take off the network."""
        savings: Dict[str, float] = {}
        for algorithm, most in (contender for group in self._groups for contender in self.contenders(group)):
            for key, count in algorithm.tasks.items():
                if not self._states[key].exhausted:
                    own = count * (self.expected_seconds(key) - self._hoped(key))
                    savings[key] = savings.get(key, 0) + (min(own, most) if math.isfinite(most) else own)
        return savings

    def priorities(self) -> Dict[str, float]:
        """Gives each task that has not converged the saving that its next trial is expected to bring."""
        negligible, priorities = _NEGLIGIBLE * self.seconds, {}
        for key, saving in self.savings().items():
            state = self._states[key]
            unproved = state.task.tiled and state.trials < _PROVED
            if unproved or (saving > negligible and state.stale < _CONVERGED):
                priorities[key] = saving / (4 + state.trials + 2 * state.stale)
        return priorities
