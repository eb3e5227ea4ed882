"""A student never gets worse."""

import copy
from dataclasses import replace

import pytest

from samples import ROOT
from tkd_agent.predictor import Predictor
from tkd_core.jobs.specs import AdaptJob, TuneJob
from tkd_core.records.logs import by_task
from tkd_host.learning.distiller import Distiller
from tkd_host.learning.promotion import hold_back
from tkd_host.learning.storage import digest, load_model, read_model


def backwards(records):
    return [replace(record, latency=1 / record.latency) for record in records]


@pytest.mark.parametrize("whole_tasks", [True, False])
def test_a_record_stays_on_its_side_as_the_window_of_newest_records_slides(records, whole_tasks):
    arrivals = [record for group in by_task(records)[:40] for record in group[:13]]
    ever_learned, ever_held = set(), set()
    for start in range(0, 140, 7):
        learned, held = hold_back(arrivals[start : start + 380], whole_tasks)
        assert len(learned) + len(held) == 380 > 2 * len(held) > 0
        ever_learned |= {record.line for record in learned}
        ever_held |= {record.line for record in held}
    assert not ever_learned & ever_held


def test_a_job_holds_back_alike_when_more_tasks_arrive(records, monkeypatch):
    groups, trained = [group[:12] for group in by_task(records)[:30]], []
    distiller = Distiller(AdaptJob(names=()), None, "cpu")
    monkeypatch.setattr(distiller, "_train", lambda examples, _: trained.append(examples) or distiller.student)
    for tasks in (4, 30):
        distiller.learn([record for group in groups[:tasks] for record in group])
    early, late = ([task.programs.tolist() for task in examples[:4]] for examples in trained)
    assert early == late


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


def test_a_stored_student_that_reads_older_features_is_challenged_like_any_other(records):
    distiller = Distiller(TuneJob(names=("model",)), None, "cpu")
    distiller.promote(read_model(ROOT / "tests" / "released" / "student-1.onnx"))
    assert distiller.student.info.architecture.features == "tiles"
    assert distiller.learn(backwards([record for group in by_task(records)[:6] for record in group[:30]])) is True
    assert distiller.student.info.architecture.features == "cpu-tiles"


def test_nothing_is_promoted_without_measurements_to_compare_on(records):
    distiller = Distiller(AdaptJob(names=()), None, "cpu")
    first = digest(distiller.student)
    assert distiller.learn(backwards(by_task(records)[0][:3])) is None
    assert digest(load_model(distiller.bundle, "student")) == first
    assert not Predictor(distiller.bundle).info.comparison.replaced


def test_the_comparison_counts_only_held_back_measurements(records, monkeypatch):
    """The new student is the old one upside down, and only the held-back measurements agree with it."""
    truth = [record for group in by_task(records)[:6] for record in group[:40]]
    learned, held = hold_back(truth, whole_tasks=False)
    distiller = Distiller(AdaptJob(names=()), None, "cpu")
    opposite = copy.deepcopy(distiller.student)
    opposite.score = lambda features, start=distiller.student: -start.score(features)
    monkeypatch.setattr(distiller, "_train", lambda *_: opposite)
    assert distiller.learn(learned + backwards(held))

    found = Predictor(distiller.bundle).info.comparison
    assert (found.replaced, found.programs, found.tasks) == (True, len(held), 6)
    assert 1 - found.before == pytest.approx(found.after) and found.after - found.before > found.margin > 0
    assert load_model(distiller.bundle, "student").info.comparison is None  # its own students inherit none
