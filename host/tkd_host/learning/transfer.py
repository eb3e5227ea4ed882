"""Where a model's weights start, who teaches it, and for how long it trains."""

from __future__ import annotations

import copy
from typing import Callable, List, NamedTuple, Optional, Sequence

import torch
from msgspec.structs import replace

from tkd_core.bundle import FORMAT_VERSION, Architecture, ModelInfo
from tkd_core.device import Kind
from tkd_core.errors import InputError
from tkd_core.features import FEATURE_SETS
from tkd_core.records import Record, by_task
from tkd_host.architectures import student_architecture
from tkd_host.learning.model import CostModel
from tkd_host.learning.storage import digest
from tkd_host.learning.training import Examples, Plan, fit, make_examples


class Lesson(NamedTuple):
    """A model that is ready to train, with all that its training needs."""

    model: CostModel
    examples: List[Examples]
    plan: Plan
    teacher: Optional[CostModel]
    seed: int

    def run(self, proceed: Callable[[], bool] = lambda: True) -> CostModel:
        fit(self.model, self.examples, self.plan, self.seed, self.teacher, proceed)
        return self.model


def new_model(architecture: Architecture, kind: Kind, seed: int) -> CostModel:
    info = ModelInfo(FORMAT_VERSION, architecture, FEATURE_SETS[architecture.features].version, kind)
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        return CostModel(info)


def cut_down(teacher: CostModel) -> CostModel:
    """A student that starts from its teacher's first layers."""
    student = CostModel(replace(teacher.info, architecture=student_architecture(teacher.info.architecture)))
    student.load_state_dict(teacher.state_dict(), strict=False)
    student.info = replace(student.info, parent=digest(teacher))
    return student


def from_logs(records: Sequence[Record], start: Architecture | CostModel, seed: int) -> Lesson:
    """A new teacher of an architecture, or the student of a teacher."""
    groups = by_task(records)
    if not groups:
        raise InputError("the logs hold no valid measurement, only failures or costs of 0; give logs of a tuning run")
    if len({group[0].device.kind for group in groups}) > 1:
        raise InputError("the logs mix CPU and GPU records; train a model on each")
    teacher = start if isinstance(start, CostModel) else None
    model = cut_down(start) if isinstance(start, CostModel) else new_model(start, groups[0][0].device.kind, seed)
    examples = _enrol(model, records)
    if not examples:
        raise InputError("no task in the logs has two programs of different latency; give logs of a longer run")
    return Lesson(model, examples, _full_plan(examples), teacher, seed)


def from_batches(
    records: Sequence[Record], student: CostModel, teacher: CostModel, transfer: str, seed: int
) -> Optional[Lesson]:
    """The next student of a device, or None while its records rank nothing.

    Each starts from the first student again: one that went on from the last would overfit the earliest batches.
    """
    if transfer == "scratch":
        model = new_model(student.info.architecture, student.info.kind, seed)
    else:
        model = copy.deepcopy(student)
        model.info = replace(model.info, parent=digest(teacher if transfer == "distill" else student))
    examples = _enrol(model, records)
    if not examples:
        return None
    plan = _full_plan(examples) if transfer == "scratch" else _update_plan(examples)
    return Lesson(model, examples, plan, teacher if transfer == "distill" else None, seed)


def _enrol(model: CostModel, records: Sequence[Record]) -> List[Examples]:
    """The examples, noted in what the model says about itself."""
    info, valid = model.info, [group[0] for group in by_task(records)]
    devices = tuple(sorted({*info.devices, *(record.device.name for record in valid)}))
    model.info = replace(info, devices=devices, tasks=tuple(sorted({*info.tasks, *(record.task for record in valid)})))
    return make_examples(records, info)


def _count(examples: Sequence[Examples]) -> int:
    return sum(len(task.labels) for task in examples)


def _full_plan(examples: Sequence[Examples]) -> Plan:
    return Plan(steps=min(50 + _count(examples) // 3, 6000), rate=2e-3, weight_decay=0.1)


def _update_plan(examples: Sequence[Examples]) -> Plan:
    return Plan(steps=min(20 + _count(examples) // 8, 400), rate=3e-4)
