from html.parser import HTMLParser

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tkd_core.costmodel.comparison import StudentComparison
from tkd_core.errors import InputError
from tkd_core.jobs.profile import KernelProfile, Moment, Part, Profile, Round
from tkd_core.jobs.results import Report, read_report
from tkd_core.jobs.specs import AdaptResult, TuneResult
from tkd_core.report.charts import Axis
from tkd_core.report.page import render

numbers, counts = st.floats(allow_nan=False, allow_infinity=False), st.integers(-(1 << 63), 1 << 63)
texts = st.text(max_size=5).map("<script>{}\"'".format)


def few(items):
    return st.lists(items, max_size=3)


profiles = st.builds(
    Profile,
    names=few(texts),
    device=texts,
    activities=st.dictionaries(texts, numbers, max_size=3),
    moments=few(st.builds(Moment, numbers, counts, st.none() | numbers, st.none() | numbers, st.booleans())),
    parts=few(st.builds(Part, texts, texts, texts, counts, numbers, st.booleans(), numbers, counts, texts)),
    kernels=few(st.builds(KernelProfile, texts, few(texts), st.none() | numbers, texts, texts, counts)),
    peak_operations=numbers,
    predictions=few(st.tuples(numbers, numbers)),
    failures=st.dictionaries(texts, counts, max_size=3),
    rounds=few(st.builds(Round, few(counts), few(counts), st.none() | numbers)),
    notices=few(texts),
)
inputs = st.dictionaries(texts, st.tuples(texts, st.tuples(counts)), max_size=2)
results = st.builds(
    TuneResult, *[numbers] * 3, texts, numbers, counts, numbers, counts, counts, texts, texts, counts, counts, inputs
)


comparisons = st.none() | st.builds(StudentComparison, st.booleans(), counts, counts, numbers, numbers, numbers)


@given(profiles, results, comparisons)
def test_whatever_a_board_says_makes_a_page_and_stays_text(profile, result, comparison):
    tags, parser = [], HTMLParser()
    parser.handle_starttag = lambda name, _: tags.append(name)
    parser.feed(
        render(Report(tuned=result, adapted=AdaptResult(1, 2, 3, 4, False, comparison), account=profile)).decode()
    )
    assert "section" in tags
    assert "script" not in tags


@pytest.mark.parametrize(
    ("values", "ticks"), [([3, 17], [0, 5, 10, 15, 20]), ([-8, 41], [-10, 0, 10, 20, 30, 40, 50]), ([0], [0, 0.2])]
)
def test_an_axis_covers_its_values_in_round_steps(values, ticks):
    assert Axis.over("", values).ticks == ticks


@pytest.mark.parametrize(
    ("comparison", "verdict"),
    [
        (StudentComparison(True, 40, 4, 0.6, 0.7, 0.05), "is better than"),
        (StudentComparison(True, 40, 4, 0.6, 0.7, 0.15), "is not clearly better than"),
        (StudentComparison(True, 40, 4, 0.7, 0.6, 0.05), "is worse than"),
        (StudentComparison(True, 4, 2, 0.0, 1.0, 0.0), "too few to tell"),
        (StudentComparison(False, 40, 4, 0.6, 0.6, 0.0), "none beat it"),
    ],
)
def test_a_student_is_called_better_only_beyond_the_margin(comparison, verdict):
    assert verdict in render(Report(adapted=AdaptResult(1, 2, 3, 4, comparison=comparison))).decode()


def test_a_report_from_before_comparisons_opens(tmp_path):
    (tmp_path / "report.json").write_text('{"version":1,"adapted":{"tasks":1,"pool":9,"trials":3,"students":2}}')
    page = render(read_report(tmp_path / "report.json")).decode()
    assert "3 of 9 programs" in page and "new student" not in page


def test_a_newer_report_is_refused_by_name(tmp_path):
    (tmp_path / "report.json").write_bytes(msgspec.json.encode(Report(version=99)))
    with pytest.raises(InputError, match="version 99"):
        read_report(tmp_path / "report.json")
