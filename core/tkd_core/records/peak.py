"""No program beats its device's peak. This finds the records that claim to, and those that were timed against them.

Earlier releases scaled each timing by a task's fastest record with no limit, so one stall on a busy machine made that
record impossibly fast, and then every later one of its task too fast as well. Their logs and stores still hold those.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Dict, List, Optional, Sequence, Tuple

import msgspec

from tkd_core.hardware.device import Device
from tkd_core.ir.computation import Computation, arithmetic

if TYPE_CHECKING:
    from tkd_core.records.logs import Record

# Operations a second. A CPU core gets two multiply-adds on each byte of a vector in each cycle, at 6 GHz.
_VECTOR_BYTE_PEAK = 2 * 2 * 6e9
# Most logs do not count a GPU's multiprocessors, so the 16 that are then assumed must cover the largest GPU.
_MULTIPROCESSOR_PEAK = 2e13
_QUICKEST_CALL = {"cpu": 1e-9, "gpu": 1e-7}  # seconds, for a kernel that does nothing
_BATCH_SECONDS = 2  # programs that were timed together are recorded within this time


def shortest_latency(computation: Optional[Computation], device: Device) -> float:
    """Give the seconds below which no program of a task can run. The bound is several times too generous."""
    if device.kind == "gpu":
        peak = device.multiprocessors * _MULTIPROCESSOR_PEAK
    else:
        peak = device.cores * device.vector_bytes * _VECTOR_BYTE_PEAK
    # A dot product of words is described as calls, which count for many operations, but it is one multiply-add.
    nests = tuple(msgspec.structs.replace(n, cost=min(n.cost, 2)) if n.reduction else n for n in computation or ())
    operations = min(arithmetic(nests), 1 << 100)  # a damaged note's may not fit a float
    return max(operations / peak, _QUICKEST_CALL[device.kind])


class _Result(msgspec.Struct, array_like=True):
    costs: List[float]
    error: int
    all_cost: float
    time: float


class _Line(msgspec.Struct):
    r: _Result


def _scaled_at(record: Record) -> Optional[float]:
    """Give the time at which an earlier release scaled a record, or None if another program wrote it.

    Those releases alone gave the sum of the costs as Ansor's `all_cost`.
    """
    try:
        result = msgspec.json.decode(record.line, type=_Line).r
    except msgspec.DecodeError:
        return None
    return result.time if math.isclose(result.all_cost, sum(result.costs)) else None


class PeakFilter:
    """This drops false records. It remembers when each task went wrong, so a log may pass through it in parts."""

    def __init__(self) -> None:
        self._wrong_since: Dict[Tuple[Device, str], float] = {}

    def true_records(self, records: Sequence[Record]) -> List[Record]:
        """Leave out the records that beat the peak, and those that an earlier release scaled by one that did."""
        shortest: Dict[Tuple[Device, str], float] = {}
        possible = []
        for record in records:
            task = record.device, record.task
            if task not in shortest:
                shortest[task] = shortest_latency(record.computation, record.device)
            if record.latency is None or record.latency >= shortest[task]:
                possible.append(record)
            elif (time := _scaled_at(record)) is not None:
                self._wrong_since[task] = min(self._wrong_since.get(task, math.inf), time - _BATCH_SECONDS)
        return [record for record in possible if not self._was_dragged(record)] if self._wrong_since else possible

    def _was_dragged(self, record: Record) -> bool:
        since = self._wrong_since.get((record.device, record.task))
        if since is None or record.latency is None:
            return False
        time = _scaled_at(record)
        return time is not None and time >= since
