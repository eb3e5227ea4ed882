"""What a job notes as it works, for its report."""

from __future__ import annotations

import math
import re
import time
from collections import Counter
from typing import Dict, List, Optional, Sequence, Tuple, TypeVar

import msgspec
import numpy as np
from msgspec.structs import replace

from tkd_agent.hardware.board import read_conditions
from tkd_core.hardware.device import Device
from tkd_core.jobs.profile import KernelProfile, Moment, Part, Profile, Round

Item = TypeVar("Item")

# A profile must fit one frame of a message, even if all its text needs escapes.
_MOST_MOMENTS, _MOST_PREDICTIONS, _MOST_PARTS, _MOST_LINES, _LONGEST = 400, 1500, 500, 30, 300
_KERNEL_BYTES, _MOST_NODES, _LONGEST_NAME = 200_000, 12, 80
_PATH = re.compile(r"/\S+/\S+")  # differs between two failures of one cause


class Profiler:
    """Notes where a job's time goes, how its estimate falls, and what fails."""

    def __init__(self) -> None:
        self.rounds: List[Round] = []
        self.notices: List[str] = []
        self._began = self._turned = time.monotonic()
        self._activity = "importing"
        self._activities: Dict[str, float] = {}
        self._moments: List[Moment] = []
        self._predictions: List[Tuple[float, float]] = []
        self._failures: List[str] = []

    def turn_to(self, activity: str) -> str:
        """The time from now on is spent on that. Returns the last one."""
        now, last = time.monotonic(), self._activity
        self._activities[last] = self._activities.get(last, 0) + now - self._turned
        self._activity, self._turned = activity, now
        return last

    def mark(self, trials: int, latency_ms: Optional[float] = None) -> None:
        conditions, seconds = read_conditions(), round(time.monotonic() - self._began, 2)
        self._moments.append(Moment(seconds, trials, latency_ms, conditions.celsius, conditions.throttled))

    def compare(self, outcomes: Sequence[Tuple[float, float]]) -> None:
        """Notes the scores and latencies of some programs of one task. A score is twice the logarithm of speed."""
        speeds = np.array([(score / 2, -math.log(latency)) for score, latency in outcomes if math.isfinite(score)])
        if len(speeds) > 1:
            self._predictions += map(tuple, (speeds - speeds.mean(axis=0)).round(3).tolist())

    def fail(self, stage: str, cause: str) -> None:
        """Notes a failure at some stage. Any thread may call this."""
        self._failures.append(f"{stage}: {_PATH.sub('...', cause)}"[:_LONGEST])

    def profile(
        self,
        names: Sequence[str],
        device: Device,
        earlier_trials: int,
        parts: Sequence[Part] = (),
        peak: float = 0,
        kernels: Sequence[KernelProfile] = (),
    ) -> Profile:
        """Returns what has been noted, cut to a size that fits a message."""
        self.turn_to(self._activity)
        failures = Counter(dict(Counter(self._failures).most_common(_MOST_LINES)))
        failures["other causes"] = len(self._failures) - sum(failures.values())
        return Profile(
            names=[name[-_LONGEST:] for name in names[:_MOST_LINES]],
            device=device.platform or device.name,
            earlier_trials=earlier_trials,
            activities={name: round(seconds, 2) for name, seconds in self._activities.items()},
            moments=_thinned(self._moments, _MOST_MOMENTS),
            parts=sorted(parts, key=lambda part: -part.ms)[:_MOST_PARTS],
            kernels=_fitted(kernels),
            peak_operations=peak,
            predictions=_thinned(self._predictions, _MOST_PREDICTIONS),
            failures=dict(+failures),
            rounds=self.rounds,
            notices=[notice[:_LONGEST] for notice in self.notices[:_MOST_LINES]],
        )


def _fitted(kernels: Sequence[KernelProfile]) -> List[KernelProfile]:
    """Keeps the slowest kernels that fit, in their order, and sums the rest in a last row so that no time is lost."""

    def shortened(kernel: KernelProfile) -> KernelProfile:
        nodes = [name[-_LONGEST_NAME:] for name in kernel.nodes[:_MOST_NODES]]
        if len(kernel.nodes) > _MOST_NODES:
            nodes.append(f"and {len(kernel.nodes) - _MOST_NODES} more")
        return replace(kernel, name=kernel.name[:_LONGEST_NAME], nodes=nodes, shape=kernel.shape[:_LONGEST_NAME])

    short = list(map(shortened, kernels))
    slowest = sorted(range(len(short)), key=lambda n: -(short[n].ms or 0))
    fitting = int((np.cumsum([len(msgspec.json.encode(short[n])) for n in slowest]) <= _KERNEL_BYTES).sum())
    rows, rest = [short[n] for n in sorted(slowest[:fitting])], slowest[fitting:]
    if rest:
        rows.append(KernelProfile(f"{len(rest)} quicker kernels", [], sum(short[n].ms or 0 for n in rest)))
    return rows


def _thinned(items: List[Item], most: int) -> List[Item]:
    """Evenly, with the first and the last."""
    return [items[n] for n in np.linspace(0, len(items) - 1, min(len(items), most)).round().astype(int)]
