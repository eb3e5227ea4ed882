import itertools

import numpy as np
import pytest

from tkd_agent.comparison import judge
from tkd_agent.timing import time_program


def clock(*costs):
    endless = itertools.cycle(costs)
    return lambda calls, samples: list(itertools.islice(endless, samples))


@pytest.mark.parametrize(("cost", "samples"), [(0.05, 1), (0.003, 1), (0.0015, 3), (0.001, 7)])
def test_a_program_is_timed_as_often_as_it_deserves(cost, samples):
    assert time_program(cost, clock(cost), best=0.001) == [cost] * samples


def test_a_noisy_contender_is_timed_longer():
    assert len(time_program(0.001, clock(0.0008, 0.0009, 0.001), best=0.001)) > 7


def test_a_cold_first_call_does_not_condemn_a_short_program():
    assert min(time_program(0.001, clock(1e-5), best=1e-5)) == 1e-5


@pytest.mark.parametrize(
    ("found", "verdict"),
    [
        ([10.0, 1.001], (pytest.approx(0.001), True)),
        ([10.0, 1.1], (pytest.approx(0.1), False)),
        ([10.0, np.nan], (None, False)),
        ([10.0], (None, False)),
    ],
)
def test_outputs_are_judged_against_the_reference(found, verdict):
    assert judge([np.array(found)], [np.array([10.0, 1.0])]) == verdict
