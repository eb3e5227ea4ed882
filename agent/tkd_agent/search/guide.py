"""The student's part in one round of one task: it scores what the space comes across, and then picks the trials."""

from __future__ import annotations

from typing import List, Optional, Sequence

import numpy as np

from tkd_agent.engines.protocol import Candidate, Proposal, SearchRequest
from tkd_agent.search.correction import Correction, first_doubts, most_promising
from tkd_agent.search.cost_model import Student, chance
from tkd_agent.search.spaces.protocol import SearchSpace
from tkd_agent.search.strategy import UNSCORED, Evolution
from tkd_core.ir.schedule import Step

_CONSIDERED = 96  # of a space's proposals, which keeps the choice among them to a few milliseconds


def search_round(
    space: SearchSpace, evolution: Evolution, student: Optional[Student], request: SearchRequest
) -> Proposal:
    """Does one round of search. With no student, scores are random, and trials come in the space's own order."""
    if student is None:
        return space.propose(evolution, chance, request)
    correction = None
    if request.correct and request.timings:
        programs, latencies = zip(*request.timings)
        correction = Correction(student([program.steps for program in programs]), np.array(latencies))

    def cost_model(programs: Sequence[Sequence[Step]]) -> np.ndarray:
        if not programs:
            return np.zeros(0)
        return correction.scores(student(programs)) if correction else student(programs).scores

    proposal = space.propose(evolution, cost_model, request)
    if not request.correct:
        return proposal
    return Proposal(_in_order(proposal.best, student, correction, request.wanted), proposal.sampled)


def _in_order(
    candidates: List[Candidate], student: Student, correction: Optional[Correction], count: int
) -> List[Candidate]:
    """Brings the `count` most promising to the front. Those that the student cannot judge keep their places."""
    judged = [candidate for candidate in candidates if candidate.origin != UNSCORED]
    if len(judged) < 2:
        return candidates
    scored = student([candidate.program.steps for candidate in judged[:_CONSIDERED]])
    if correction:
        picks = most_promising(correction.scores(scored), correction.doubts(scored), count)
    else:  # the space's first pick may ship unmeasured, and is chosen with that in mind
        picks = most_promising(scored.scores, first_doubts(scored), count, given=[0])
    ordered = (judged[place] for place in dict.fromkeys([*picks, *range(len(judged))]))
    return [candidate if candidate.origin == UNSCORED else next(ordered) for candidate in candidates]
