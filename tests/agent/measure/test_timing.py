import itertools
import statistics

import pytest

from tkd_agent.measure.timing import interleave


def clock(*costs):
    return itertools.cycle(costs).__next__


def test_a_program_is_timed_as_often_as_it_deserves():
    costs = interleave([clock(cost) for cost in (0.001, 0.00101, 0.0012, 0.003, 0.05)])
    assert list(map(len, costs)) == [15, 15, 4, 1, 1]


def test_a_machine_that_slows_down_does_not_crown_one_that_dropped_out():
    calls = itertools.count()
    samplers = [lambda cost=cost: cost * (1 if next(calls) < 12 else 2) for cost in (0.001, 0.00101, 0.0013)]
    assert list(map(statistics.median, interleave(samplers))) == pytest.approx([0.001, 0.00101, 0.0013])


def test_a_reference_kernel_that_stalls_once_is_still_timed_rightly():
    stalled = itertools.chain([0.1], itertools.repeat(1e-4)).__next__
    assert list(map(statistics.median, interleave([stalled, clock(1.1e-4)]))) == pytest.approx([1e-4, 1.1e-4])


def test_a_cold_first_call_does_not_condemn_a_short_program():
    assert interleave([clock(1e-5), clock(0.001, 0.9e-5)])[1][0] == 0.9e-5
