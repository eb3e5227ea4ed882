"""Where the network's time is, and how much of it tuning could still save: which ways lead, and which tasks pay."""

from __future__ import annotations

import math
from typing import Callable, Dict, Iterator, List, Mapping, Optional, Tuple, Union

from tkd_agent.engines.protocol import Extraction, Fixture, Task, Way
from tkd_agent.search.roofline import Peak
from tkd_agent.search.task_state import TaskState

_NEAR_PEAK = 1.1  # times the floor, which is about as near as a real program gets
_RIVAL, _FINALIST = 1.15, 1.3  # times the leading way's time
_RIVAL_TRIALS = 14  # that any way gets which could lead
_PROVED = 24  # trials before a floor, which is an estimate, may end a task
_CONVERGED = 48  # trials with no progress
_NEGLIGIBLE = 0.001  # of the network's time


def kernels_of(way: Way) -> Iterator[Tuple[str, int]]:
    yield from way.tasks.items()
    yield from way.fixtures.items()


class Outlook:
    """`measured` gives the seconds of a task's winner or of a fixture, if it has been timed."""

    def __init__(
        self,
        extraction: Extraction,
        states: Mapping[str, TaskState],
        peak: Peak,
        measured: Callable[[str], Optional[float]],
    ) -> None:
        self._choices, self._states, self._peak, self._measured = extraction.choices, states, peak, measured
        kernels: List[Union[Task, Fixture]] = [*extraction.tasks, *extraction.fixtures]
        self._kernels = {kernel.key: kernel for kernel in kernels}

    def expected_seconds(self, key: str) -> float:
        seconds = self._measured(key)
        if seconds is not None:
            return seconds
        failed = key in self._states and self._states[key].trials and self._states[key].exhausted
        return math.inf if failed else self._peak.guess(self._kernels[key])

    def _hoped(self, key: str) -> float:
        """The least that more tuning could make of it."""
        state, expected = self._states.get(key), self.expected_seconds(key)
        fixed = state is None or state.exhausted
        return expected if fixed else min(expected, _NEAR_PEAK * self._peak.floor(self._kernels[key]))

    def expected(self, way: Way) -> float:
        return sum(count * self.expected_seconds(key) for key, count in kernels_of(way))

    def is_timed(self, key: str) -> bool:
        return self._measured(key) is not None

    def is_measured(self, way: Way) -> bool:
        return all(self.is_timed(key) for key, _ in kernels_of(way))

    def leader(self, choice: str) -> Way:
        return min(self._choices[choice], key=self.expected)

    @property
    def seconds(self) -> float:
        """Of the layers that there is anything to decide about."""
        return sum(filter(math.isfinite, (self.expected(self.leader(choice)) for choice in self._choices)))

    def contenders(self, choice: str) -> List[Tuple[Way, float]]:
        """The leader, and the ways that could still beat it, each with the most that tuning it could save."""
        leader = self.leader(choice)
        lead, found = self.expected(leader), []
        for way in self._choices[choice]:
            saving = lead - sum(count * self._hoped(key) for key, count in kernels_of(way))
            young = any(self._states[key].trials < _RIVAL_TRIALS for key in way.tasks)
            close = young or self.expected(way) < _RIVAL * lead
            if way is leader or (self.is_measured(leader) and saving > 0.05 * lead and close):
                found.append((way, saving))
        return found

    def finalists(self, choice: str) -> List[Way]:
        """The tuned ways that may be the fastest; with none, the best guess that needs no search."""
        ways = sorted(self._choices[choice], key=self.expected)
        tuned = [way for way in ways if all(self._states[key].parents for key in way.tasks)]
        if tuned:
            limit = _FINALIST * min(map(self.expected, filter(self.is_measured, tuned)), default=0)
            return [way for way in tuned if self.expected(way) <= limit or not self.is_measured(way)]
        return ([way for way in ways if all(self._states[key].task.tiled for key in way.tasks)] or ways)[:1]

    def savings(self) -> Dict[str, float]:
        """For each task of a contender, the seconds that more trials could take off the network."""
        savings: Dict[str, float] = {}
        for way, most in (contender for choice in self._choices for contender in self.contenders(choice)):
            for key, count in way.tasks.items():
                if not self._states[key].exhausted:
                    own = count * (self.expected_seconds(key) - self._hoped(key))
                    savings[key] = savings.get(key, 0) + (min(own, most) if math.isfinite(most) else own)
        return savings

    def priorities(self) -> Dict[str, float]:
        """Of the tasks that have not converged: the saving that each next trial is expected to bring."""
        negligible, priorities = _NEGLIGIBLE * self.seconds, {}
        for key, saving in self.savings().items():
            state = self._states[key]
            unproved = state.task.tiled and state.trials < _PROVED
            if unproved or (saving > negligible and state.stale < _CONVERGED):
                priorities[key] = saving / (4 + state.trials + 2 * state.stale)
        return priorities
