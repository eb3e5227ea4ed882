import itertools

import pytest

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
