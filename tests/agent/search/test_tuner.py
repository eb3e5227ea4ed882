"""The whole tuning loop, against a pool whose latencies are known."""

import math
import time
import uuid
from collections import Counter

import msgspec
import pytest

from fake_pool import DEVICE, PEAK, FakePool, extraction_of, product_task, register_tile
from tkd_agent.engines.protocol import Algorithm, Decision
from tkd_agent.jobs.standalone import StandaloneLink
from tkd_agent.jobs.tune import early_end, other_devices
from tkd_agent.measure.worker import CallFailed
from tkd_agent.search.tuner import ROUND_TRIALS, Tuner
from tkd_core.jobs.specs import Techniques
from tkd_core.records.logs import Outcome, make_record

BEST_TILE = 3, 32
LARGE, SMALL = product_task("large", 96, 256, 512), product_task("small", 24, 64, 16)


def floor(task):
    return task.operations / PEAK.operations


def likes_one_tile(task, program):
    """At best a program takes twice its floor, so that no task ends by reaching the peak."""
    distance = sum(abs(math.log(size / best)) for size, best in zip(register_tile(task, program), BEST_TILE))
    return floor(task) * (2 + distance)


def tuner_for(pool, extraction, seed=0, history=(), **techniques):
    records = []
    techniques = Techniques(shipped_schedules=False, **techniques)
    return Tuner(pool, extraction, StandaloneLink(None, records.extend), history, seed, techniques), records


@pytest.mark.parametrize("seed", range(3))
def test_the_search_finds_each_tasks_best_tile_and_then_stops(tmp_path, seed):
    tasks = [LARGE, product_task("other", 48, 128, 1024)]
    tuner, records = tuner_for(FakePool(tmp_path, likes_one_tile), extraction_of(tasks), seed)
    assert (tuner.run(trials=400), tuner.failures) == (True, [])
    decision = tuner.decide(math.inf)
    assert [register_tile(task, decision.programs[task.key]) for task in tasks] == [BEST_TILE] * 2
    assert decision.seconds == pytest.approx({task.key: 2 * floor(task) for task in tasks})
    assert len({(record.task, record.identity) for record in records}) == len(records) == tuner.trials


@pytest.mark.parametrize(("budget", "small_share"), [(True, (0, 0.15)), (False, (0.4, 0.6))])
def test_trials_go_to_the_task_that_can_save_the_most(tmp_path, budget, small_share):
    tuner, records = tuner_for(FakePool(tmp_path, likes_one_tile), extraction_of([LARGE, SMALL]), budget=budget)
    assert (tuner.run(trials=40), len(records)) == (False, 40)
    least, most = small_share
    assert least < Counter(record.task for record in records)["small"] / 40 < most


@pytest.mark.parametrize(
    ("transform", "algorithms", "winner"), [(0.1, True, "winograd"), (5, True, "direct"), (0.1, False, "direct")]
)
def test_an_algorithm_wins_only_with_its_transforms_counted(tmp_path, transform, algorithms, winner):
    cheaper = product_task("product", 48, 256, 512)
    rivals = [Algorithm("direct", {"large": 1}, {}), Algorithm("winograd", {"product": 1}, {"transform": 1})]
    pool = FakePool(tmp_path, likes_one_tile, {"transform": transform * floor(LARGE)})
    extraction = extraction_of([LARGE, cheaper], {"layer": rivals}, ["transform"])
    tuner, _ = tuner_for(pool, extraction, algorithms=algorithms)
    tuner.run(trials=120)
    assert tuner.decide(math.inf).algorithms == {"layer": winner}


def test_the_runners_up_are_a_close_algorithm_or_else_the_second_programs(tmp_path):
    tasks = [LARGE, product_task("close", 96, 256, 480), product_task("alone", 48, 128, 1024)]
    groups = {"layer": [Algorithm(task.key, {task.key: 1}, {}) for task in tasks[:2]]}
    groups["other"] = [Algorithm("direct", {"alone": 1}, {})]
    tuner, _ = tuner_for(FakePool(tmp_path, likes_one_tile), extraction_of(tasks, groups))
    tuner.run(trials=200)
    decision = tuner.decide(math.inf)
    others = tuner.runners_up(decision)
    assert (decision.algorithms["layer"], others.algorithms["layer"]) == ("close", "large")
    assert others.programs == {"large": tuner.best.winner("large").program, "alone": tuner.best.of("alone")[1].program}


def test_a_resumed_search_counts_its_earlier_trials_and_repeats_none(tmp_path):
    first, earlier = tuner_for(FakePool(tmp_path, likes_one_tile), extraction_of([LARGE]))
    first.run(trials=10)
    second, later = tuner_for(FakePool(tmp_path, likes_one_tile), extraction_of([LARGE]), history=earlier)
    second.run(trials=25)
    assert (len(earlier), len(later)) == (10, 15)
    assert len({record.identity for record in earlier + later}) == 25


def test_a_reference_kernel_that_stalls_does_not_shrink_its_rivals_records(tmp_path):
    pool = FakePool(tmp_path, likes_one_tile)
    pool.disturb = lambda seconds: [100 * seconds[0], *seconds[1:]]
    tuner, records = tuner_for(pool, extraction_of([LARGE]))
    tuner.run(trials=60)
    assert min(record.latency / likes_one_tile(LARGE, record.program) for record in records) > 0.7


def test_no_record_is_scaled_past_the_devices_peak(tmp_path):
    pool = FakePool(tmp_path, lambda task, program: 1.01 * floor(task))
    pool.disturb = lambda seconds: [1.5 * seconds[0], *seconds[1:]]
    tuner, records = tuner_for(pool, extraction_of([LARGE]))
    tuner.run(trials=20)
    assert min(record.latency for record in records) == pytest.approx(floor(LARGE), rel=1e-3)


def test_a_stored_record_that_is_too_good_gives_way_once_it_is_timed(tmp_path):
    first, records = tuner_for(FakePool(tmp_path, likes_one_tile), extraction_of([LARGE]))
    first.run(trials=10)
    slowest = max(records, key=lambda record: record.latency)
    ratcheted = make_record(DEVICE, LARGE.computation, slowest.program, [floor(LARGE) / 2], Outcome.OK)
    tuner, later = tuner_for(FakePool(tmp_path, likes_one_tile), extraction_of([LARGE]), history=[ratcheted])
    tuner.run(trials=80)
    assert register_tile(LARGE, tuner.decide(math.inf).programs["large"]) == BEST_TILE
    assert min(record.latency for record in later) > floor(LARGE)


@pytest.mark.parametrize("earlier", [1, 10])
def test_a_winner_whose_timing_fails_later_leaves_a_decision_that_can_be_sent(tmp_path, earlier):
    first, records = tuner_for(FakePool(tmp_path, likes_one_tile), extraction_of([LARGE]))
    first.run(trials=earlier)
    winner = first.best.winner("large").program

    def latency(task, program):
        return math.inf if program == winner else 10 * likes_one_tile(task, program)

    tuner, _ = tuner_for(FakePool(tmp_path, latency), extraction_of([LARGE]), history=records)
    tuner.run(trials=earlier + 1)
    decision = msgspec.json.decode(msgspec.json.encode(tuner.decide(math.inf)), type=Decision)
    assert 0 < decision.seconds["large"] < math.inf
    assert decision.programs["large"] != winner or earlier == 1


def test_searches_that_fail_are_not_said_to_have_converged(tmp_path):
    def fail(*_):
        raise CallFailed("no sketch")

    pool = FakePool(tmp_path, likes_one_tile)
    pool.search = fail
    tuner, _ = tuner_for(pool, extraction_of([LARGE, SMALL]))
    assert tuner.run(trials=50)
    assert early_end(tuner.failures, 2) == "the search ends early, and it failed for 2 of 2 tasks (no sketch)"


@pytest.mark.parametrize("count", [1, 2])
def test_with_builders_elsewhere_a_round_is_timed_while_the_next_is_built(tmp_path, count):
    class Lent(FakePool):
        builds_elsewhere = True

        def _build(self, task, device, program, path):
            path = f"{path}-{uuid.uuid4().hex}"  # two rounds are built at once
            built.append(path)
            return super()._build(task, device, program, path)

        def _time(self, libraries, footprint, interleave):
            timed.update(library.path for library in libraries)
            time.sleep(0.01)
            waiting.append(len(set(built) - timed))
            return super()._time(libraries, footprint, interleave)

    built, timed, waiting = [], set(), []
    tasks = [LARGE, product_task("other", 48, 128, 1024)][:count]
    tuner, records = tuner_for(Lent(tmp_path, likes_one_tile), extraction_of(tasks), budget=False)
    assert (tuner.run(trials=48), len({(record.task, record.identity) for record in records})) == (False, 48)
    assert (set(built), ROUND_TRIALS in waiting) == (timed, True)


def test_a_job_says_when_its_earlier_records_are_for_other_threads_or_another_target(tmp_path):
    tuner, records = tuner_for(FakePool(tmp_path, likes_one_tile), extraction_of([SMALL]))
    tuner.run(trials=3)
    one_thread = msgspec.structs.replace(DEVICE, cores=1, target=f"{DEVICE.target} -num-cores=1")
    abroad = msgspec.structs.replace(DEVICE, name="abroad", target="llvm -mcpu=abroad")
    assert (other_devices(records, DEVICE), other_devices([], abroad)) == (None, None)
    assert other_devices(records, one_thread).startswith("the 3 earlier records are for --threads 2, ")
    assert other_devices(records, abroad).startswith("the 3 earlier records are for 'llvm -mcpu=fake', ")
