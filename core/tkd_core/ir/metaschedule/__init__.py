"""MetaSchedule's databases, read with no TVM. Each record is rewritten as the Ansor record that tiles alike."""

from __future__ import annotations

import hashlib
import json
import re
from functools import cached_property
from pathlib import Path
from typing import Any, Dict, Iterable, List, Optional, Tuple

import msgspec

from tkd_core.hardware.device import Device, device_from_target
from tkd_core.ir.computation import Computation
from tkd_core.ir.metaschedule.traces import translate
from tkd_core.ir.metaschedule.workloads import Workload, read_workloads

RECORD, WORKLOAD = re.compile(r"\[\d+, ?\["), re.compile(r'\["-?\d+", ?"')  # how their lines begin

_OPTIONS = "arch", "mcpu", "mtriple", "mattr", "num-cores"  # of a target: those that tell devices apart
_Trace = Tuple[List[Tuple[str, List[Any], List[Any], List[str]]], List[Tuple[int, Any]]]
_decode = msgspec.json.Decoder(Tuple[int, Tuple[_Trace, Optional[List[float]], Dict[str, Any], msgspec.Raw]]).decode


def workload_file(records: Path) -> Optional[Path]:
    """Find the workloads that belong to a file of records. MetaSchedule names a database's two files alike."""
    name = records.name.replace("tuning_record", "workload")
    names = () if name == records.name else (name, f"{name}.gz", re.sub(r"\.gz$", "", name))
    return next(filter(Path.is_file, map(records.with_name, names)), None)


class Database:
    """This rewrites one database's records. Without its workloads, it cannot say what their tasks compute."""

    def __init__(self, records: Optional[Path]) -> None:
        self._records = records

    @cached_property
    def _workloads(self) -> List[Optional[Workload]]:
        file = self._records and workload_file(self._records)
        return read_workloads(file) if file else []

    def rewrite(self, line: str) -> Tuple[str, str, Optional[Computation]]:
        """Return Ansor's line, its task's key and what that computes. Raise ValueError for a damaged line."""
        number, (trace, costs, target, arguments) = _decode(line)
        workload = self._workloads[number] if number < len(self._workloads) else None
        key = f"metaschedule-{workload.key if workload else f'{number}-{hashlib.sha256(arguments).hexdigest()[:16]}'}"
        program = [[key, target_text(target, _OPTIONS), _hardware(target)], [[], translate(*trace, workload)]]
        rewritten = json.dumps({"i": program, "r": [costs or [0], 0, 0, 0], "v": "metaschedule"})
        return rewritten, key, workload.computation if workload else None


def device_of(target: Dict[str, Any]) -> Device:
    """Describe the device of a target, as MetaSchedule exports one."""
    return device_from_target(str(target.get("kind")), target_text(target, _OPTIONS), _hardware(target))


def target_text(target: Dict[str, Any], options: Iterable[str]) -> str:
    """Write a target and some of its options as TVM 0.19 does."""

    def text(value: Any) -> str:
        return ",".join(map(str, value)) if isinstance(value, (list, tuple)) else str(value)

    return " ".join([str(target.get("kind")), *(f"-{name}={text(target[name])}" for name in options if name in target)])


def _hardware(target: Dict[str, Any]) -> List[Any]:
    """Give Ansor's eight hardware parameters, as far as TKD reads them."""
    names = "num-cores", "", "", "max_shared_memory_per_block", "", "max_threads_per_block", "", "thread_warp_size"
    return [target.get(name, 0) for name in names]
