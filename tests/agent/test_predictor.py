"""The shipped bundles, on whichever ONNX Runtime is installed. CI also runs this on JetPack 4's."""

import pytest
from scipy.stats import kendalltau

from samples import ROOT
from tkd_agent.predictor import Predictor
from tkd_core.costmodel.bundle import SHIPPED_STUDENTS
from tkd_core.records.logs import by_task


@pytest.mark.parametrize("kind", SHIPPED_STUDENTS)
def test_a_shipped_student_gives_its_check_scores(kind):
    assert Predictor(SHIPPED_STUDENTS[kind]).info.kind == kind


def test_the_shipped_student_ranks_the_programs_that_it_learned_from(records):
    group = max(by_task(records), key=len)
    scores = Predictor().score([record.schedule for record in group], group[0].device)
    assert kendalltau(scores, [-record.latency for record in group])[0] > 0.5


def test_a_released_model_scores_as_it_did(records):
    """The features of a released version never change."""
    released = Predictor(ROOT / "tests" / "released" / "student-1.onnx")
    scores = released.score([record.schedule for record in records[::700]], records[0].device)
    assert scores.tolist() == pytest.approx([3.227, 1.04, 4.088, 5.838, 2.191, 5.506], abs=2e-3)
