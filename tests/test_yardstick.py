"""The pools that the student is judged on, and the replay of a search over them."""

from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest

from guides import Chance, Student, Trees
from pools import time_carefully
from replay import replay
from settings import StoredPools
from tkd_host.learning.storage import read_model


def test_careful_timing_ranks_close_programs_on_a_machine_that_drifts():
    rng, true = np.random.default_rng(0), np.linspace(1, 1.5, 60)

    def call(function, kernels, footprint, interleave, timeout):
        pace = rng.uniform(1, 1.6) * rng.uniform(1, 1.2, 7)
        stalls = np.where(rng.random((len(kernels), 7)) < 0.03, 5, 1)
        return np.outer(kernels, pace) * stalls * rng.normal(1, 0.01, stalls.shape)

    workers = SimpleNamespace(runner=contextmanager(lambda: (yield SimpleNamespace(call=call))))
    passes = time_carefully(workers, true, 3)
    errors = np.array(list(map(np.median, passes))) / true
    assert errors / np.median(errors) == pytest.approx(1, abs=0.015)
    assert (len(passes[0]), len(passes[-1])) == (6, 3)


def test_a_replay_repeats_and_the_shipped_student_beats_chance_on_tasks_that_it_has_not_seen():
    setting = StoredPools("whole", validation=True)
    student, spaces = read_model(setting.student()), setting.spaces
    assert not any(student.info.knows(space.task.key, space.records[0].fingerprint) for space in spaces)

    def distances(guide, seed=0):
        return replay(spaces, setting.schedules, guide, 10, seed)

    assert np.array_equal(distances(Chance()), distances(Chance()))
    assert not np.array_equal(distances(Chance()), distances(Trees(student.info, 0)))
    ours, chance = (np.mean([distances(guide, seed) for seed in range(4)]) for guide in (Student(student), Chance()))
    assert 0 < ours < 0.6 * chance
