"""The student's part in one round of one task: it scores what the space comes across, and then picks the trials."""

from __future__ import annotations

from typing import Callable, List, Optional

import numpy as np

from tkd_agent.engines.protocol import Candidate, Proposal, SearchRequest
from tkd_agent.search.correction import Correction, Scored
from tkd_agent.search.cost_model import CostModel, Student, chance
from tkd_agent.search.spaces.protocol import SearchSpace
from tkd_agent.search.strategy import UNSCORED, Evolution

# One trial in so many is any that the space would have measured, whatever its score. No measurement can correct a
# student about a kind of move that it never lets through.
_UNADVISED = 3
_CONSIDERED = 96  # of a space's proposals, which keeps the choice among them to a few milliseconds


def search_round(
    space: SearchSpace, evolution: Evolution, student: Optional[Student], request: SearchRequest
) -> Proposal:
    """Does one round of search. With no student, the scores are random.

    The trials come in the space's own order, until the task has measurements by which to correct a student.
    """
    if student is None:
        return space.propose(evolution, chance, request)
    if not request.timings:
        return space.propose(evolution, _cost_model(student, lambda scored: scored.scores), request)
    programs, latencies = zip(*request.timings)
    correction = Correction(student([program.steps for program in programs]), np.array(latencies))
    proposal = space.propose(evolution, _cost_model(student, correction.scores), request)
    return Proposal(_in_order(proposal.best, student, correction, request), proposal.sampled)


def _cost_model(student: Student, scores_of: Callable[[Scored], np.ndarray]) -> CostModel:
    return lambda programs: scores_of(student(programs)) if programs else np.zeros(0)


def _in_order(
    candidates: List[Candidate], student: Student, correction: Correction, request: SearchRequest
) -> List[Candidate]:
    """Brings a round's most promising trials to the front. Those that the student cannot judge keep their places."""
    judged = [candidate for candidate in candidates if candidate.origin != UNSCORED]
    if not judged:
        return candidates
    scored = student([candidate.program.steps for candidate in judged[:_CONSIDERED]])
    count = min(request.wanted, len(judged))
    advised = correction.most_promising(scored, count - count // _UNADVISED)
    unadvised = np.random.default_rng(request.seed).permutation(count).tolist()
    ordered = (judged[place] for place in dict.fromkeys([*advised, *unadvised, *range(len(judged))]))
    return [candidate if candidate.origin == UNSCORED else next(ordered) for candidate in candidates]
