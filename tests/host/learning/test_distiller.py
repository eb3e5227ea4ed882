"""A student never gets worse."""

from dataclasses import replace

import pytest

from tkd_core.jobs.specs import AdaptJob, TuneJob
from tkd_core.records.logs import by_task
from tkd_host.learning.distiller import Distiller
from tkd_host.learning.promotion import hold_back


def backwards(records):
    return [replace(record, latency=1 / record.latency) for record in records]


@pytest.mark.parametrize(("tasks", "whole_tasks"), [(12, True), (12, False), (2, True)])
def test_a_record_that_is_held_back_stays_so_as_more_arrive(records, tasks, whole_tasks):
    groups = by_task(records)[:tasks]
    first, later = ([record for group in groups for record in group[part]] for part in (slice(6), slice(6, 12)))
    (learned, held), (learned_later, held_later) = (hold_back(some, whole_tasks) for some in (first, first + later))
    assert len(learned) + len(held) == len(first) > 3 * len(held) > 0
    assert all(record in held_later for record in held)
    assert all(record in learned_later and record not in held_later for record in learned)


def test_a_student_that_loses_on_held_back_measurements_is_not_promoted(records):
    """Only the measurements that it learns from are wrong, and it fits those better than the old one does."""
    truth = [record for group in by_task(records)[:12] for record in group[:40]]
    _, held = hold_back(truth, whole_tasks=False)
    misleading = [record if record in held else backwards([record])[0] for record in truth]
    distiller = Distiller(TuneJob(names=("model",)), None, "cpu")
    first = distiller.bundle
    assert distiller.learn(misleading) is False
    assert distiller.bundle == first

    assert distiller.learn(backwards(truth)) is True
    assert distiller.bundle != first


def test_nothing_is_promoted_without_measurements_to_judge_by(records):
    distiller = Distiller(AdaptJob(names=()), None, "cpu")
    first = distiller.bundle
    assert distiller.learn(backwards(by_task(records)[0][:5])) is None
    assert distiller.bundle == first
