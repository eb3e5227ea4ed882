import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tkd_core.costmodel.sampling import SAMPLERS, has_settled, pick_by_filter, pick_by_rdu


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


def test_rdu_takes_the_best_then_weighs_distance_and_uncertainty():
    scores, rng = np.array([0.0, 0.3, 0.5, 0.9, 1.0]), np.random.default_rng(0)
    # Beside 1.0, the program of 0.5 is worth 0.25 + 0.0625, that of 0.3 0.21 + 0.1225, and that of 0 only 0.25.
    assert pick_by_rdu(scores, 3, rng) == [4, 1, 2]
    assert pick_by_rdu(scores, 2, rng, [4]) == [1, 2]


@pytest.mark.parametrize("seed", range(5))
def test_rdu_gives_each_kind_of_operator_its_share_of_a_small_budget(seed):
    kinds = ["conv"] * 30 + ["dense"] * 10 + ["pool"] * 10
    quotas = SAMPLERS["rdu"].quotas([100] * 50, kinds, 0.004, np.random.default_rng(seed))
    assert [sum(quotas[part]) for part in (slice(30), slice(30, 40), slice(40, 50))] == [12, 4, 4]


@given(st.lists(st.tuples(st.integers(0, 20), st.sampled_from("abc")), max_size=20), st.sampled_from([0.01, 0.5, 1.0]))
def test_rdu_spends_the_same_budget_as_the_filter(tasks, ratio):
    sizes, kinds = [size for size, _ in tasks], [kind for _, kind in tasks]
    quotas = SAMPLERS["rdu"].quotas(sizes, kinds, ratio, np.random.default_rng(0))
    assert sum(quotas) == sum(share_budget(sizes, ratio, np.random.default_rng(0)))
    assert all(quota <= size for quota, size in zip(quotas, sizes))


def test_predictions_have_settled_when_two_students_agree():
    scores = np.random.default_rng(0).normal(size=50)
    assert has_settled([scores, 3 * scores + 1 + 0.01 * scores[::-1]])
    assert not has_settled([scores, scores + scores[::-1]])
    assert not has_settled([scores])
