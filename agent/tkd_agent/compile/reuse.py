"""What earlier jobs chose and measured, applied to a model that may have other weights."""

from __future__ import annotations

import dataclasses
import os
from collections import Counter
from pathlib import Path
from typing import Dict, Hashable, List, NamedTuple, Optional, Sequence, Tuple

from msgspec.structs import replace

from tkd_agent.engines.protocol import Decision, Extraction
from tkd_core.errors import InputError
from tkd_core.hardware.device import Device, backend_of, options_of
from tkd_core.jobs.decisions import SavedDecision
from tkd_core.jobs.native import DECISION
from tkd_core.jobs.results import read_decision
from tkd_core.records.logs import Record, read_logs
from tkd_core.records.program import Program
from tkd_core.system.files import PathLike, unreadable

_DECISION_MARK = b'"algorithms"'  # which no log has


class Usage(NamedTuple):
    """What became of the records. A decision's programs count among them."""

    used: int
    ignored: Dict[str, int]  # by cause


def _processor(device: Device) -> Hashable:
    """The rest of a target's text differs between the engines, and between a board and its entry in the table."""
    options = options_of(device.target)
    return backend_of(device.target), *(options.get(name) for name in ("mcpu", "arch", "model"))


def mismatch(theirs: Device, ours: Device) -> Optional[str]:
    """Says why one device's programs are not applied to another, in words that complete "records that"."""
    if _processor(theirs) != _processor(ours):
        return f"are for another processor, {theirs.target!r}; give its --board or --target"
    if ours.kind == "cpu" and theirs.cores != ours.cores:
        return f"are for --threads {theirs.cores}, and not {ours.cores}"
    return None


class Earlier:
    """Each path is a job's folder, a decision or a log. A decision wins over later ones, and over any log."""

    def __init__(self, paths: Sequence[PathLike]) -> None:
        self._decisions: List[SavedDecision] = []
        self._records: List[Record] = []
        self._skipped: Counter[str] = Counter()
        for path in map(Path, paths):
            self._read(path)

    def _read(self, path: Path) -> None:
        is_decision = _is_decision(path)
        if has_decision := is_decision or os.path.isfile(path / DECISION):
            self._decisions.append(read_decision(path if is_decision else path / DECISION))
        log = read_logs([] if is_decision else [path])
        if not has_decision and not log.records:
            raise InputError(f"{path} holds no records; give --records the --out of `tkd tune`, or its {DECISION}")
        self._records += log.records
        self._skipped.update({f"are lines that are {cause}": count for cause, count in log.skipped.items()})

    def device_like(self, device: Device, threads: Optional[int]) -> Optional[Device]:
        """Returns the first of their devices that has the same processor, and the threads if those are given."""
        devices = (each.device for some in (self._decisions, self._records) for each in some)
        alike = (each for each in devices if _processor(each) == _processor(device))
        return next((each for each in alike if threads in (None, each.cores)), None)

    def decided(self, extraction: Extraction, device: Device) -> Tuple[Decision, Extraction]:
        """Returns the choices that the decisions hold for this network, and what is left to decide."""
        fitting = [each for each in self._decisions if not mismatch(each.device, device)]
        algorithms: Dict[str, str] = {}
        programs: Dict[str, Program] = {}
        for saved in reversed(fitting):
            for group, rivals in extraction.groups.items():
                for each in rivals:
                    if each.name == saved.algorithms.get(group) and each.tasks.keys() <= saved.programs.keys():
                        algorithms[group] = each.name
                        programs.update((key, program) for key in each.tasks if (program := saved.programs[key]))
        left = {group: rivals for group, rivals in extraction.groups.items() if group not in algorithms}
        keys = {key for rivals in left.values() for each in rivals for key in each.tasks}
        rest = replace(extraction, tasks=[task for task in extraction.tasks if task.key in keys], groups=left)
        return Decision(algorithms, programs, chains=fitting[0].chains if fitting else True), rest

    def history(self, device: Device) -> List[Record]:
        """Returns the records, with those that suit the device as its own. The others are only source schedules."""
        return [
            each if mismatch(each.device, device) else dataclasses.replace(each, device=device)
            for each in self._records
        ]

    def usage(self, extraction: Extraction, device: Device, decision: Decision) -> Usage:
        """Counts the records whose programs are in the decision, and says why each of the others is not."""
        found = [(each.device, each.task, each.program, bool(each.latency)) for each in self._records]
        measured = {(theirs.target, program) for theirs, _, program, _ in found}
        for saved in self._decisions:
            chosen = [(task, program) for task, program in saved.programs.items() if program]
            found += [(saved.device, *each, True) for each in chosen if (saved.device.target, each[1]) not in measured]
        tasks, unclaimed, ignored = {task.key for task in extraction.tasks}, dict(decision.programs), +self._skipped
        for theirs, task, program, has_run in found:
            if cause := mismatch(theirs, device):
                ignored[cause] += 1
            elif task not in tasks:
                ignored["are of tasks that this model lacks, or has with another shape, --dtype or engine"] += 1
            elif not has_run:
                ignored["are of programs that failed"] += 1
            elif unclaimed.get(task) == program:
                del unclaimed[task]
            else:
                ignored["lost to another program or algorithm"] += 1
        return Usage(len(decision.programs) - len(unclaimed), dict(ignored.most_common()))


def _is_decision(path: Path) -> bool:
    """A copy that is kept beside a model may have any name."""
    if path.is_dir():
        return False
    try:
        with path.open("rb") as file:
            return path.name == DECISION or _DECISION_MARK in file.read(1 << 12).replace(b"\0", b"")
    except OSError as error:
        raise unreadable(path, error) from None
