"""How measurements and doubt change what a student would have measured."""

import numpy as np
import pytest

from fake_pool import DEVICE, NoEvolution, product_task, register_tile
from tkd_agent.engines.protocol import Candidate, Proposal, SearchRequest
from tkd_agent.search.correction import Correction, Scored
from tkd_agent.search.cost_model import student_at
from tkd_agent.search.guide import search_round
from tkd_agent.search.spaces import space_of
from tkd_agent.search.strategy import UNSCORED
from tkd_agent.search.task_state import TaskState
from tkd_core.costmodel.bundle import SHIPPED_STUDENTS
from tkd_core.jobs.specs import Techniques
from tkd_core.records.logs import Outcome, make_record
from tkd_core.records.program import Program

TASK = product_task("product", 96, 256, 512)
TIMED = [(Program.of(["", ""], [[0]]), 1.0)]


def scored(places, scores):
    return Scored(np.array(places, float)[:, None], np.array(scores, float))


def test_programs_like_an_underrated_one_rise_above_those_like_an_overrated_one():
    correction = Correction(scored([0, 10], [0.2, 0]), np.array([1.2, 1.0]))
    overrated, underrated = correction.scores(scored([0.1, 10.1], [0.2, 0]))
    assert underrated - overrated == pytest.approx(2 * np.log(1.2), abs=0.05)


def test_a_student_that_was_right_keeps_its_scores_in_any_unit_of_time():
    scores, others = np.array([3.0, 2.5, 2.8]), scored([0.5, 7], [2.9, 1.0])
    for unit in (1e-6, 1.0):
        correction = Correction(scored([0, 1, 2], scores), unit * np.exp(-scores / 2))
        assert correction.scores(others) == pytest.approx(others.scores)


def test_a_student_that_is_right_only_about_bad_programs_is_not_believed_about_good_ones():
    scores, speeds = np.array([0, 0.1, 0.2, -2, -3]), np.array([0, -0.05, -0.1, -2, -3])
    correction = Correction(scored([0, 0, 0, 0, 0], scores), np.exp(-speeds / 2))
    modest, favourite = correction.scores(scored([0, 0], [0, 0.4]))
    assert modest > favourite


def test_one_stalled_timing_hardly_moves_the_scores_of_good_programs():
    others = scored([1.1, 5], [0, 0])
    moved = Correction(scored([0, 1, 1.2], [0, 0, 0]), np.array([1, 1, 500.0])).scores(others)
    assert np.abs(moved).max() < 0.02


def test_doubt_is_least_beside_a_measurement_and_a_repeated_one_does_no_harm():
    correction = Correction(scored([0, 0], [0, 0]), np.array([1.0, 1.02]))
    near, far = correction.doubts(scored([0.01, 8], [0, 0])).diagonal()
    assert 0 < 20 * near < far


def test_a_round_takes_another_kind_before_a_near_copy_but_not_a_hopeless_one():
    correction = Correction(scored([-6], [0.5]), np.array([1.0]))
    assert correction.most_promising(scored([0, 0.01, 6, 12], [1, 0.99, 0.8, -3]), 9) in ([0, 2, 1, 3], [2, 0, 1, 3])


class Listed:
    """A space that proposes the same programs in every round."""

    def __init__(self, origins):
        self.best = [Candidate(Program.of(["", ""], [[n]]), 0, origin) for n, origin in enumerate(origins)]

    def propose(self, evolution, cost_model, request):
        assert not len(cost_model([]))
        return Proposal(self.best, [])


def order_of(origins, **request):
    def student(programs):
        return scored(*[[steps[0][0] for steps in programs]] * 2)

    proposal = search_round(Listed(origins), None, student, SearchRequest(**request))
    return [candidate.program.steps[0][0] for candidate in proposal.best]


def test_the_first_round_and_a_variant_that_the_student_cannot_see_keep_their_order():
    origins = ["descent", UNSCORED, "descent", "descent"]
    assert order_of(origins) == [0, 1, 2, 3]
    assert order_of(origins, timings=TIMED, wanted=2) == [3, 1, 2, 0]


def test_a_third_of_the_trials_are_the_spaces_own_whatever_their_scores():
    orders = [order_of(["descent"] * 20, timings=TIMED, wanted=6, seed=seed) for seed in range(20)]
    assert {tuple(order[:4]) for order in orders} == {(19, 18, 17, 16)}
    assert {place for order in orders for place in order[4:6]} == set(range(6))


def test_only_sound_timings_correct_the_student():
    state, programs = TaskState(TASK), [Program.of([TASK.key, DEVICE.target], [["CI", n]]) for n in range(3)]
    state.add(make_record(DEVICE, None, programs[0], [], Outcome.BUILD_FAILED))
    state.add(make_record(DEVICE, None, programs[1], [2e-3], Outcome.OK).as_throttled())
    state.add(make_record(DEVICE, None, programs[2], [1e-3], Outcome.OK))
    assert state.request(7, [], [], Techniques(), np.random.default_rng(0)).timings == [(programs[2], 1e-3)]


def test_on_a_device_that_the_student_misjudges_fewer_trials_are_wasted():
    """Here a program is the faster the fewer rows its register tile has, which no real processor would teach."""

    def mean_latency(techniques, seed):
        state, records, rng = TaskState(TASK), [], np.random.default_rng(seed)
        student = student_at(str(SHIPPED_STUDENTS["cpu"]), TASK, DEVICE)
        for _ in range(5):
            request = state.request(7, sorted(records, key=lambda record: record.latency)[:8], [], techniques, rng)
            proposal = search_round(space_of(TASK.computation, DEVICE, True), NoEvolution(TASK), student, request)
            for program in state.choose(proposal, 7, rng):
                seconds = 1e-3 * register_tile(TASK, program)[0] ** 0.5
                records.append(make_record(DEVICE, TASK.computation, program, [seconds], Outcome.OK))
                state.add(records[-1])
        return np.mean([record.latency for record in records[7:]])

    corrected, plain = ([mean_latency(Techniques(correction=on), n) for n in range(3)] for on in (True, False))
    assert sum(corrected) < 0.95 * sum(plain)
