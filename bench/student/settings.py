"""The devices on which searches are replayed, each with its pools and with a student that has seen none of them."""

from __future__ import annotations

from functools import cached_property
from pathlib import Path
from typing import List, Protocol, Sequence

import numpy as np

import logs
import tkd_host
from gpu_schedules import database, measured
from pool_space import PoolSpace
from tkd_agent.search.database import SHIPPED_SCHEDULES
from tkd_core.costmodel.bundle import SHIPPED_STUDENTS
from tkd_core.costmodel.metrics import POOL
from tkd_core.records.logs import Record, by_task, read_logs
from tkd_host.learning.storage import read_model

_STORED = Path(__file__).with_name("stored")
_DATA = Path(__file__).parents[2] / "data"
_GPU_PROGRAMS = 300


class Setting(Protocol):
    """All that a replay needs of one device. Each part is made when it is first asked for."""

    @property
    def spaces(self) -> List[PoolSpace]: ...

    @property
    def schedules(self) -> List[Record]: ...

    def student(self) -> Path:
        """Returns the student's file, which it may first have to train."""


def _trained(named: Sequence[str], student: Path) -> Path:
    """Trains a teacher and its student by the shipped models' recipe, unless an earlier run has."""
    teacher, cache = student.with_suffix(".safetensors"), student.with_name("cache")
    if not teacher.exists():
        tkd_host.train(named, teacher, cache=cache)
    if not student.exists():
        tkd_host.train(named, student, teacher=teacher, cache=cache)
    return student


class StoredPools:
    """The pools that `measure_pools.py` has stored, with the shipped student and schedules."""

    def __init__(self, device: str, validation: bool) -> None:
        self._log = _STORED / f"{device}{'-validation' if validation else ''}.json.gz"

    @cached_property
    def spaces(self) -> List[PoolSpace]:
        return list(map(PoolSpace, by_task(read_logs([self._log]).records)))

    @cached_property
    def schedules(self) -> List[Record]:
        return read_logs([SHIPPED_SCHEDULES["cpu"]]).records

    def student(self) -> Path:
        return SHIPPED_STUDENTS["cpu"]


class UnseenVectors(StoredPools):
    """The one-core device, with a student that has learned from no record of 128-bit vectors."""

    def __init__(self, validation: bool, work: Path) -> None:
        super().__init__("one-core", validation)
        self._work = work

    def student(self) -> Path:
        named = [f"{log.name.partition('.')[0]}={log}" for log in sorted(_DATA.glob("cpu-*.json.gz"))]
        return _trained([log for log in named if "pools-sse" not in log], self._work / "wide-vectors.onnx")


class GpuLogs:
    """One fold of the K80's public logs. The student and the schedules know the earlier folds, on all three GPUs."""

    def __init__(self, records: Path, validation: bool, work: Path) -> None:
        fold = logs.HELD_OUT - 1 if validation else logs.HELD_OUT
        self._replayed, self._learned = (
            logs.files(records, ["k80"], [fold]),
            logs.files(records, logs.GPUS, range(fold)),
        )
        self._work = work

    @cached_property
    def spaces(self) -> List[PoolSpace]:
        """A pool is drawn from what Ansor's search chose to measure, which follows its unguided samples.

        A log has no strides, so two folds may describe a task alike. Such a task is left out.
        """
        rng, spaces, student = np.random.default_rng(0), [], read_model(self.student()).info
        for file in self._replayed:
            guided = list({record.identity: record for record in measured(file)}.values())[POOL:]
            if not student.knows(guided[0].task, guided[0].fingerprint):
                spaces.append(PoolSpace([guided[place] for place in rng.permutation(len(guided))[:_GPU_PROGRAMS]]))
        return spaces

    @cached_property
    def schedules(self) -> List[Record]:
        return database(self._learned)

    def student(self) -> Path:
        return _trained([f"{file.parent.name}={file}" for file in self._learned], self._work / "gpu.onnx")
