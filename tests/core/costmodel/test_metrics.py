import dataclasses

import numpy as np
import pytest

from tkd_core.costmodel.metrics import evaluate, pairwise_accuracy, pools
from tkd_core.errors import InputError


def latencies(pool):
    return np.array([record.latency for record in pool])


def test_a_perfect_ranking_and_its_reverse(few_records):
    perfect = evaluate(lambda pool: -latencies(pool), few_records)
    reverse = evaluate(latencies, few_records)
    assert (perfect.top1, perfect.top5, perfect.weighted_top1, perfect.tau) == pytest.approx((1, 1, 1, 1))
    assert reverse.tau == pytest.approx(-1)
    assert reverse.top1 == pytest.approx(np.mean([latencies(p).min() / latencies(p).max() for p in pools(few_records)]))


def test_a_pool_is_the_first_distinct_valid_programs(records):
    many = [dataclasses.replace(records[0], steps=[["CI", n // 2]], latency=n or None) for n in range(600)]
    (pool,) = pools(many)
    assert [record.latency for record in pool] == [1, *range(2, 256, 2)]


def test_nothing_to_rank_is_refused(records):
    with pytest.raises(InputError, match="two measured programs"):
        evaluate(latencies, records[:1])


def test_pairwise_accuracy_skips_equal_latencies_and_halves_equal_scores():
    scores, latencies = np.array([3.0, 1.0, 2.0, 3.0]), np.array([1.0, 2.0, 2.0, 4.0])
    assert pairwise_accuracy(scores, latencies) == pytest.approx((1 + 1 + 0.5 + 0 + 0) / 5)
