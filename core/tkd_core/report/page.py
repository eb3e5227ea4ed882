"""The page: its sections in order, and those that both kinds of job have."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Iterator
from xml.etree.ElementTree import Element, tostring

from tkd_core.jobs.profile import Profile
from tkd_core.jobs.results import Report
from tkd_core.report.adapting import adapting_sections
from tkd_core.report.charts import Axis, Chart
from tkd_core.report.markup import bar, figure, ratio, section, table, tag
from tkd_core.report.tuning import tuning_sections

_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"


def render(report: Report) -> bytes:
    """Make the whole HTML page. A board's facts are not trusted: any text or number gives a harmless page."""
    profile = report.account or Profile()
    title = ", ".join(profile.names) or ("A tuned library" if report.tuned else "A student")
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("link", rel="icon", href="data:,"),
        tag("title", f"{title} - TKD"),
        tag("style", Path(__file__).with_name("style.css").read_text()),
    )
    body = tag("body", tag("h1", title))
    if report.tuned:
        body.extend(tuning_sections(report.tuned, profile))
    if report.adapted:
        body.extend(adapting_sections(report.adapted, profile))
    if report.account:
        body.extend(_history(profile))
    else:
        body.append(tag("p", "The agent sent no profile of how the job went."))
    page = tostring(tag("html", head, body, lang="en"), encoding="unicode", method="html")
    return f"<!doctype html>\n{page}\n".encode(errors="replace")


def _history(profile: Profile) -> Iterator[Element]:
    if profile.predictions:
        yield _predictions(profile)
    yield _activities(profile)
    failures = [(f"{count:,}", cause) for cause, count in profile.failures.items()]
    yield section("failures", "Failures", table(("Times", "Cause"), failures, [0]) if failures else "None in this run.")
    yield _heat(profile)
    if profile.notices:
        yield section("notes", "Notes", tag("ul", *(tag("li", notice) for notice in profile.notices)))


def _predictions(profile: Profile) -> Element:
    points = [(predicted / math.log(2), measured / math.log(2)) for predicted, measured in profile.predictions]
    distances = sorted(max(map(abs, point)) for point in points)
    farthest = distances[len(distances) * 98 // 100]  # the axes need not reach a few outliers
    reach = next((reach for reach in (0.5, 1, 2, 4) if farthest <= reach), 6)
    ticks = [reach * n / 2 for n in range(-2, 3)]
    chart = Chart(*(Axis(f"{which} speed", ticks, lambda x: f"{2**x:.3g}x") for which in ("predicted", "measured")))
    chart.curve([(-reach, -reach), (reach, reach)], "level")
    chart.dots(points, "cloud")
    sizes = (math.hypot(*values) for values in zip(*points))
    correlation = ratio(sum(x * y for x, y in points), math.prod(sizes))
    return section(
        "predictions",
        "Predicted against measured",
        f"Each of these {len(points):,} programs is set against the others of its task and round, and was scored "
        f"before it was measured. The correlation is {correlation:.2f}. It tends to be lower where all were "
        "picked for their high scores.",
        chart.svg,
    )


def _activities(profile: Profile) -> Element:
    total = sum(profile.activities.values())
    spent = sorted((item for item in profile.activities.items() if item[1] > total / 2000), key=lambda item: -item[1])
    rows = [
        (name, figure(seconds), bar(seconds, spent[0][1], f"{ratio(seconds, total):.0%}")) for name, seconds in spent
    ]
    summary = f"The agent worked for {figure(total)} s in this run."
    if profile.earlier_trials:
        summary += f" It went on from {profile.earlier_trials:,} earlier measurements."
    return section("time", "Where the time went", summary, table(("", "Seconds", "Share"), rows, [1]))


def _heat(profile: Profile) -> Element:
    readings = [(moment.seconds, moment.celsius) for moment in profile.moments if moment.celsius is not None]
    throttled = [moment for moment in profile.moments if moment.throttled]
    slowed = f"It was throttled at {len(throttled)} of {len(profile.moments)} readings." if throttled else ""
    if not readings:
        return section("heat", "Heat", f"TKD reads no processor's temperature on this machine. {slowed}")
    seconds, degrees = zip(*readings)
    chart = Chart(Axis.over("seconds", seconds), Axis.over("degrees C", degrees))
    chart.curve(readings)
    chart.dots(readings)
    if throttled:
        chart.dots([(moment.seconds, moment.celsius) for moment in throttled if moment.celsius is not None], "alarm")
        chart.legend({"throttled": "alarm"})
    return section(
        "heat", "Heat", f"The board reached {max(degrees):.0f} C. {slowed or 'It was never throttled.'}", chart.svg
    )
