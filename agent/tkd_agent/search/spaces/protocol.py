"""The seam between the search and a kind of device."""

from __future__ import annotations

from typing import List, Protocol

from tkd_agent.engines.protocol import Proposal, SearchRequest
from tkd_agent.search.cost_model import CostModel
from tkd_agent.search.strategy import Evolution
from tkd_core.records.program import Program

UNTILED_FILL = 0.1  # a guess, for a task with no tilings


class SearchSpace(Protocol):
    """The programs that one task can have on one device, and how to look among them."""

    tiled: bool  # TKD writes its programs itself, so that it has good ones before any is measured
    fill: float  # the share of the device's arithmetic that the task's shape lets a program use
    rivals_fixed_schedule: bool  # the search may lose to the engine's own schedule, which should be timed too
    patience: float  # the seconds after which a round of search is given up

    def sample(self, evolution: Evolution, count: int, seed: int) -> List[Program]:
        """Draws up to `count` distinct programs with no cost model. An adapting job measures among these."""

    def propose(self, evolution: Evolution, cost_model: CostModel, request: SearchRequest) -> Proposal:
        """Does one round of search, and returns the programs that are worth measuring next."""
