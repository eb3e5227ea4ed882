import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tkd_core.sampling import SAMPLERS, pick_by_filter


@pytest.mark.parametrize("name", SAMPLERS)
@given(st.lists(st.floats(-1e3, 1e3) | st.just(0.0), max_size=300), st.integers(0, 40), st.integers(0, 5))
def test_a_sampler_picks_the_count_and_nothing_twice(name, scores, count, taken):
    chosen = list(range(min(taken, len(scores))))
    picks = SAMPLERS[name].pick(np.array(scores), count, np.random.default_rng(0), chosen)
    assert len(set(picks)) == len(picks) == min(count, len(scores) - len(chosen))
    assert set(picks) <= set(range(len(chosen), len(scores)))


def test_the_filter_takes_a_typical_score_then_high_ones_far_apart():
    scores = np.array([0.0, 0.01, 0.02, 0.03, 0.04, 0.5, 0.99, 1.0])
    typical, *rest = pick_by_filter(scores, 3, np.random.default_rng(0))
    assert typical <= 4
    assert rest == [7, 5]  # 0.99 scores higher than 0.5, but lies beside a program already chosen


def test_the_filter_ignores_the_scale_and_sign_of_scores():
    scores = np.random.default_rng(1).normal(size=100)
    picks = [pick_by_filter(values, 9, np.random.default_rng(0)) for values in (scores, scores * 8 - 100)]
    assert picks[0] == picks[1]


def share_budget(sizes, ratio, rng):
    return SAMPLERS["tkd"].quotas(sizes, [""] * len(sizes), ratio, rng)


@given(st.lists(st.integers(0, 128), min_size=1, max_size=80), st.sampled_from([0.01, 0.03, 0.09, 0.5, 1.0]))
def test_the_budget_is_spent_exactly_and_evenly(sizes, ratio):
    quotas = share_budget(sizes, ratio, np.random.default_rng(0))
    assert sum(quotas) == min(max(sum(sizes) * round(ratio * 100) // 100, 2), sum(sizes))
    assert all(quota <= size for quota, size in zip(quotas, sizes))
    unfilled = [quota for quota, size in zip(quotas, sizes) if 0 < quota < size]
    assert max(unfilled, default=0) - min(unfilled, default=0) <= 1


def test_a_small_budget_goes_to_fewer_tasks():
    assert sorted(filter(None, share_budget([128] * 48, 0.01, np.random.default_rng(0)))) == [4] * 14 + [5]
