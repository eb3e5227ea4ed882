"""The sections of an adapting job's report."""

from __future__ import annotations

from typing import Iterator, List, Sequence
from xml.etree.ElementTree import Element

from tkd_core.costmodel.comparison import FEWEST_PROGRAMS, StudentComparison
from tkd_core.jobs.profile import Profile, Round
from tkd_core.jobs.specs import AdaptResult
from tkd_core.report.charts import Axis, Chart, Point
from tkd_core.report.markup import bar, ratio, section, table, tag


def adapting_sections(result: AdaptResult, profile: Profile) -> Iterator[Element]:
    """Yield the headline, and then each section for which the job has the facts."""
    how = "replayed from logs, with no device" if result.replayed else "measured"
    programs = f"{result.trials:,} of {result.pool:,} programs of {result.tasks:,} tasks"
    yield tag("p", f"A student for {profile.device or 'a device'}: {programs} were {how}.", class_="headline")
    if result.comparison:
        yield _comparison(result.comparison)
    if profile.rounds:
        yield _accuracy(profile.rounds)
        yield _picks(profile.rounds)


def _comparison(comparison: StudentComparison) -> Element:
    heading, verdict = "Is the new student better?", f"{comparison.describe().capitalize()}."
    if not comparison.replaced or comparison.programs < FEWEST_PROGRAMS:
        return section("comparison", heading, verdict)
    rows = [
        ("At the start", bar(comparison.before, 1, f"{comparison.before:.0%}", strong=False)),
        ("The new student", bar(comparison.after, 1, f"{comparison.after:.0%}")),
    ]
    return section(
        "comparison",
        heading,
        verdict,
        table(("", "Pairs in order"), rows),
        "A pair is two programs of one task, and chance gets 50%. The job trained no student on these measurements. "
        "They did pick the best of its students, which flatters that one a little. The margin is two standard errors.",
    )


def _accuracy(rounds: Sequence[Round]) -> Element:
    rows = [
        (
            str(n),
            f"{sum(each.chosen):,}",
            "" if each.accuracy is None else bar(each.accuracy, 1, f"{each.accuracy:.0%}"),
        )
        for n, each in enumerate(rounds, 1)
    ]
    return section(
        "rounds",
        "Accuracy by round",
        "The student that chose each round is tested on the last round's programs, which none of them had seen: how "
        "many pairs of one task's does it put in order? Chance gets 50%. A round has no figure if it was chosen at "
        "random, or if there are no pairs. The student that you get has had the last round too.",
        table(("Round", "Programs chosen", "Pairs in order"), rows, [1]),
    )


def _picks(rounds: Sequence[Round]) -> Element:
    pool = [sum(counts) for counts in zip(*(each.pool for each in rounds))]
    chosen = [sum(counts) for counts in zip(*(each.chosen for each in rounds))]
    if not any(pool[1:]):
        return section(
            "filter", "What the filter chose", "No student scored the pool, so programs were picked at random."
        )
    width = 1 / len(pool)

    def shares(counts: List[int], offset: float) -> List[Point]:
        return [((n + offset) * width, ratio(count, sum(counts))) for n, count in enumerate(counts)]

    columns = {"pool": shares(pool, 0.1), "chosen": shares(chosen, 0.5)}
    chart = Chart(
        Axis.over("score, from its task's lowest to its highest", [1]),
        Axis.over("share of programs", [share for points in columns.values() for _, share in points], "{:.0%}".format),
    )
    for style, points in columns.items():
        chart.columns(points, 0.4 * width, style)
    chart.legend({"the pool": "pool", "chosen": "chosen"})
    summary = "It takes some programs with typical scores, and then high scores that are unlike those it has."
    return section("filter", "What the filter chose", summary, chart.svg)
