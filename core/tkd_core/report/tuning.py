"""The sections of a tuning job's report."""

from __future__ import annotations

from typing import Dict, Iterator, List
from xml.etree.ElementTree import Element

from tkd_core.hardware.device import device_from_target, has_half_vectors
from tkd_core.jobs.profile import Part, Profile
from tkd_core.jobs.specs import TuneResult
from tkd_core.report.charts import Axis, Chart
from tkd_core.report.kernels import kernels_section, operators, slowest_first, total_ms
from tkd_core.report.markup import Content, bar, figure, ratio, section, table, tag

_SHOWN = 15  # tasks
_ENOUGH_TRIALS = 20  # a task, below which more are likely to help
_MUCH = 0.2  # of a network's time


def tuning_sections(result: TuneResult, profile: Profile) -> Iterator[Element]:
    """Yield the headline, and then each section for which the job has the facts."""
    effort = f"{figure(result.seconds)} s and {result.trials:,} trials"
    yield tag(
        "p", f"{figure(result.latency_ms)} ms after {effort}: {_against_onnx_runtime(result)}.", class_="headline"
    )
    if result.latency_ms > result.onnxruntime_ms:
        yield section("advice", "What to try", tag("ul", *(tag("li", line) for line in _advice(result, profile))))
    yield _latencies(result)
    if profile.kernels:
        yield kernels_section(profile.kernels)
    if any(moment.latency_ms for moment in profile.moments):
        yield _progress(result, profile)
    if profile.parts:
        yield _tasks(result, profile)
    yield _setup(result, profile)


def _against_onnx_runtime(result: TuneResult) -> str:
    if result.latency_ms > result.onnxruntime_ms:
        return f"{ratio(result.latency_ms, result.onnxruntime_ms):.2f}x slower than ONNX Runtime"
    return f"{ratio(result.onnxruntime_ms, result.latency_ms):.2f}x faster than ONNX Runtime"


def _advice(result: TuneResult, profile: Profile) -> Iterator[str]:
    """Yield what might make a library that loses to ONNX Runtime faster, the likeliest first."""
    device = device_from_target("", result.target)
    if result.dtype and device.kind == "cpu" and not has_half_vectors(device):
        yield "This processor emulates half precision. Run it again without --dtype."
    elif result.trials < _ENOUGH_TRIALS * result.tasks:
        yield f"The search had {result.trials:,} trials for {result.tasks:,} tasks. Run it again with more --minutes."
    untuned = slowest_first([kernel for kernel in profile.kernels if not kernel.algorithm and kernel.nodes])
    share = ratio(total_ms(untuned), total_ms(profile.kernels))
    if result.tasks_tuned and share > _MUCH:
        yield (
            f"Kernels that are not tuned take {share:.0%} of the time. The slowest is {operators(untuned[0])}, for "
            f"{', '.join(untuned[0].nodes)}. If that only prepares the input or decodes the output, export without it."
        )
    if any(moment.throttled for moment in profile.moments):
        yield "The board slowed itself down while it was measured. Cool it, and tune again in a new folder."
    yield "Keep the machine idle while it tunes: other work spoils both the search and this comparison."


def _rivals(result: TuneResult) -> Dict[str, float]:
    rivals = {"TVM, untuned": result.untuned_ms, "ONNX Runtime": result.onnxruntime_ms, "TensorRT": result.tensorrt_ms}
    return {name: ms for name, ms in rivals.items() if ms}


def _latencies(result: TuneResult) -> Element:
    rivals = _rivals(result)
    slowest = max([result.latency_ms, *rivals.values()])
    rows = [("This library", bar(result.latency_ms, slowest, f"{figure(result.latency_ms)} ms"), "")]
    for name, ms in rivals.items():
        rows.append((name, bar(ms, slowest, f"{figure(ms)} ms", False), f"{ratio(ms, result.latency_ms):.2f}x"))
    return section(
        "latency",
        "Latency",
        table(("", "Median of whole calls", "Of this library's"), rows, [2]),
        "" if result.tasks_tuned else "This library is TVM's untuned build, which tuning did not beat.",
        f"ONNX Runtime ran on its {result.onnxruntime_provider}. "
        f"The library's outputs differ from ONNX Runtime's by at most {result.max_abs_error:.2g}.",
    )


def _progress(result: TuneResult, profile: Profile) -> Element:
    moments = [moment for moment in profile.moments if moment.latency_ms]
    points = [(moment.seconds, moment.latency_ms or 0) for moment in moments]
    levels = {"This library": result.latency_ms, **_rivals(result)}
    seconds, estimates = zip(*points)
    chart = Chart(Axis.over("seconds of tuning", seconds), Axis.over("latency in ms", [*estimates, *levels.values()]))
    chart.levels(levels)
    chart.curve(points)
    chart.dots(points, tips=[f"{figure(ms)} ms after {each.trials:,} trials" for each, ms in zip(moments, estimates)])
    return section(
        "progress",
        "Latency against tuning time",
        "The curve is the sum of the tasks' best times, with estimates for those not yet measured. It leaves out "
        "operators that are not tuned. The dashed lines are whole networks, timed at the end.",
        chart.svg,
    )


def _rate(part: Part) -> float:
    return ratio(1e3 * part.operations, part.ms) if part.measured else 0


def _tasks(result: TuneResult, profile: Profile) -> Element:
    total = sum(part.ms for part in profile.parts)
    # On a busy machine, a task may catch a quieter moment than the probe did.
    peak = max(profile.peak_operations, *(_rate(part) for part in profile.parts))

    def row(part: Part) -> List[Content]:
        rate = _rate(part)
        return [
            tag("span", part.name.replace("nn_", "").replace("_", " "), tag("small", part.shapes)),
            part.way,
            f"{part.calls:,}",
            f"{'' if part.measured else '~'}{figure(part.ms)}",
            bar(part.ms, total, f"{ratio(part.ms, total):.1%}", part.measured),
            bar(rate, peak, f"{figure(rate / 1e9)} ({ratio(rate, peak):.0%})") if rate else "",
            f"{part.trials:,}",
            part.origin,
        ]

    heading = "Task", "Algorithm", "Calls", "ms", "Share", "GFLOP/s, and of the peak", "Trials", "Schedule from"
    notes = f"Each task was timed by itself, as the search saw it. The device's peak is {figure(peak / 1e9)} GFLOP/s."
    if not all(part.measured for part in profile.parts):
        notes += " A time with ~ is an estimate."
    if not result.tasks_tuned:
        notes += " These are the tuned library's, which was not shipped."
    first, rest = profile.parts[:_SHOWN], profile.parts[_SHOWN:]
    shown, folded = (table(heading, map(row, parts), [2, 3, 6]) for parts in (first, rest))
    if not rest:
        return section("tasks", "Tasks", notes, shown)
    more = tag("summary", f"{len(rest)} more, with {ratio(sum(part.ms for part in rest), total):.0%} of the time")
    return section("tasks", "Tasks", notes, shown, tag("details", more, folded))


def _setup(result: TuneResult, profile: Profile) -> Element:
    rows = [("Device", profile.device), ("Target", result.target), ("Threads", str(result.threads))]
    rows += [("Compiler", result.engine), ("Converted to", result.dtype or ""), ("Cost models", str(result.students))]
    rows += [(f"Input {name}", f"{dtype} {list(shape)}") for name, (dtype, shape) in result.inputs.items()]
    return section("setup", "Built for", table((), [row for row in rows if row[1]]))
