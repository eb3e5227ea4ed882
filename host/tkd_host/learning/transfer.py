"""Where a model's weights start, and who teaches it."""

from __future__ import annotations

import copy
from contextlib import contextmanager
from typing import Iterator, List, Optional, Sequence

import torch
from msgspec.structs import astuple, replace
from torch import Tensor

from tkd_core.costmodel.bundle import FORMAT_VERSION, Architecture, ModelInfo
from tkd_core.features import FEATURE_SETS
from tkd_core.hardware.device import Kind
from tkd_host.data.examples import Examples, count_programs
from tkd_host.learning import recipes
from tkd_host.learning.architectures import build_model, student_architecture
from tkd_host.learning.model import CostModel, Trace
from tkd_host.learning.storage import digest
from tkd_host.learning.training import Proceed, TrainingRun


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the weights that are made in the block. The caller's own random numbers stay as they were."""
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        yield


def new_model(architecture: Architecture, kind: Kind, seed: int) -> CostModel:
    """Make a model with random weights."""
    info = ModelInfo(FORMAT_VERSION, architecture, FEATURE_SETS[architecture.features].version, kind)
    with seeded(seed):
        return build_model(info)


def cut_down(teacher: CostModel) -> CostModel:
    """Make a student that starts from its teacher's first layers, or first member."""
    student = build_model(replace(teacher.info, architecture=student_architecture(teacher.info.architecture)))
    weights = teacher.state_dict()
    # An ensemble's weights have the member as their first axis. Those of other models already have the student's size.
    student.load_state_dict({name: weights.get(name, own)[: len(own)] for name, own in student.state_dict().items()})
    student.info = replace(student.info, parent=digest(teacher))
    return student


def from_scratch(model: CostModel, examples: List[Examples], seed: int) -> TrainingRun:
    """Prepare the training of a copy of a new model, on measurements alone."""
    recipe = recipes.from_random_weights(model.info.architecture, count_programs(examples))
    return TrainingRun(enrol(model, examples), examples, recipe, None, seed)


def from_teacher(teacher: CostModel, examples: List[Examples], seed: int) -> TrainingRun:
    """Prepare the training of a teacher's student, on the teacher's own logs."""
    recipe = recipes.from_teacher(teacher.info.architecture, count_programs(examples))
    return TrainingRun(enrol(cut_down(teacher), examples), examples, recipe, teacher, seed)


def update(model: CostModel, examples: List[Examples], seed: int, teacher: Optional[CostModel] = None) -> TrainingRun:
    """Prepare a trained model's copy to learn new measurements.

    With a teacher, this is the paper's distillation. With none, it is fine-tuning.
    """
    updated = enrol(model, examples)
    updated.info = replace(updated.info, parent=digest(teacher or model))
    return TrainingRun(
        updated, examples, recipes.update(model.info.architecture, count_programs(examples)), teacher, seed
    )


def imitate(student: CostModel, teacher: CostModel, pool: List[Examples], seed: int) -> TrainingRun:
    """Prepare a student's copy to learn its teacher's scores of unmeasured programs."""
    trained = copy.deepcopy(student)
    trained.info = replace(teacher.info, architecture=student.info.architecture, parent=digest(teacher))
    return TrainingRun(trained, labelled_by(teacher, pool), recipes.imitate(teacher.info.architecture), None, seed)


def labelled_by(teacher: CostModel, pool: Sequence[Examples]) -> List[Examples]:
    """Label programs with a teacher's scores, in the place of measurements."""
    return [task.scored(teacher.score(task.all_features())) for task in pool]


def adapted_teacher(teacher: CostModel, examples: List[Examples], seed: int, proceed: Proceed) -> CostModel:
    """Fine-tune a copy hard, and blend it with the original. Few labels mislead that less than a gentler copy."""
    training = update(teacher, examples, seed)
    adapted = training._replace(recipe=recipes.bolder(training.recipe)).run(proceed)
    return _Blend(adapted, teacher, recipes.original_share(count_programs(examples)))


class _Blend(CostModel):
    def __init__(self, adapted: CostModel, original: CostModel, original_share: float) -> None:
        super().__init__(adapted.info)
        self._adapted, self._original, self._share = adapted, original, original_share

    def trace(self, features: Tensor) -> Trace:
        return Trace(self._adapted(features).lerp(self._original(features), self._share)[None])


def enrol(model: CostModel, examples: Sequence[Examples]) -> CostModel:
    """Copy a model, and add the devices and tasks that it is about to be trained on to its description."""
    info, groups, enrolled = model.info, [task.group for task in examples], copy.deepcopy(model)
    enrolled.info = replace(
        info,
        devices=tuple(sorted({*info.devices, *(group.device.name for group in groups)})),
        hardware=tuple(sorted({*info.hardware, *(group.device for group in groups)}, key=astuple)),
        tasks=tuple(sorted({*info.tasks, *(group.task for group in groups)})),
        fingerprints=tuple(sorted({*info.fingerprints, *filter(None, (group.fingerprint for group in groups))})),
    )
    return enrolled
