"""The speed benchmark as Markdown tables and a plot."""

from __future__ import annotations

import statistics
from pathlib import Path
from typing import Any, Dict, List, NamedTuple, Sequence, Tuple

from arms import Arm
from tkd_core.report.markup import figure


class Outcome(NamedTuple):
    name: str
    processor: str
    arms: List[Arm]
    untuned_ms: float
    onnxruntime_ms: float

    def medians(self) -> List[Tuple[Arm, List[float]]]:
        """Over the seeds of each arm, with each seed's latency."""
        groups: Dict[object, List[Arm]] = {}
        for arm in self.arms:
            groups.setdefault(arm.label if arm.tuner == "TKD" else arm.library, []).append(arm)
        found = []
        for seeds in groups.values():
            seconds, trials, ms = (
                statistics.median(getattr(a, name) for a in seeds) for name in ("seconds", "trials", "ms")
            )
            first = seeds[0]
            found.append(
                (Arm(first.tuner, first.label, seconds, int(trials), first.tasks, "", ms), [a.ms for a in seeds])
            )
        return found


def _row(outcome: Outcome, name: str, ms: float, *cells: str) -> str:
    return f"| {name} | {' | '.join(cells or [''] * 3)} | {figure(ms)} | {ms / outcome.onnxruntime_ms:.2f} |"


def tables(outcomes: Sequence[Outcome]) -> str:
    lines = []
    for outcome in outcomes:
        lines += [
            f"### {outcome.name}, on {outcome.processor}",
            "",
            "| | Minutes | Trials | A task | ms | Of ONNX Runtime |",
            "|---" * 6 + "|",
        ]
        lines += [
            _row(outcome, "ONNX Runtime", outcome.onnxruntime_ms),
            _row(outcome, "TVM, untuned", outcome.untuned_ms),
        ]
        for arm, seeds in outcome.medians():
            spread = f" (seeds: {', '.join(map(figure, seeds))})" if len(seeds) > 1 else ""
            cells = f"{arm.seconds / 60:.1f}", f"{arm.trials:,}", f"{arm.trials / max(arm.tasks, 1):.0f}"
            lines.append(_row(outcome, f"{arm.tuner}, {arm.label}{spread}", arm.ms, *cells))
        lines.append("")
    return "\n".join(lines)


def draw(outcomes: Sequence[Outcome], path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    picture = Figure(figsize=(3 * len(outcomes) + 0.5, 3.4), layout="constrained")
    legend: Dict[str, Any] = {}
    for outcome, axes in zip(outcomes, picture.subplots(1, len(outcomes), sharex=True, squeeze=False)[0]):
        curves: Dict[str, List[Tuple[float, float]]] = {}
        for arm, _ in outcome.medians():
            if "without" not in arm.label:
                name = arm.tuner if arm.tuner == "TKD" else f"{arm.tuner}, {arm.label}"
                curves.setdefault(name, []).append((arm.seconds / 60, arm.ms))
        for name, points in curves.items():
            colour = "C0" if name == "TKD" else "C3" if "64" in name else "C1"
            axes.plot(*zip(*sorted(points)), marker="o", ms=4, color=colour, label=name)
        axes.axhline(outcome.untuned_ms, color="0.3", linestyle=":", linewidth=1, label="TVM, untuned")
        axes.axhline(outcome.onnxruntime_ms, color="0.3", linestyle="--", linewidth=1, label="ONNX Runtime")
        axes.set(xscale="log", ylim=(0, None), title=f"{outcome.name}, on {outcome.processor}")
        axes.xaxis.set_major_formatter("{x:g}")
        legend.update(zip(*axes.get_legend_handles_labels()[::-1]))
    picture.supxlabel("minutes of wall-clock time, start-up included", fontsize=10)
    picture.supylabel("latency in ms", fontsize=10)
    picture.legend(list(legend.values()), list(legend), loc="outside upper center", ncols=5, frameon=False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "tkd"}):
        picture.savefig(path, metadata={"Date": None})
