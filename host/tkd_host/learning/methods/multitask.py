"""MTL-TLP (Zhai and others, 2023): devices share a trunk, and each has a head."""

from __future__ import annotations

import copy
from dataclasses import replace
from typing import List

import torch
from torch import Tensor, nn

from tkd_core.hardware.device import Device
from tkd_host.data.examples import Examples
from tkd_host.learning import transfer
from tkd_host.learning.methods.pool import Pool
from tkd_host.learning.model import CostModel, EncoderDecoder, Trace
from tkd_host.learning.training import Proceed, TrainingRun


class Heads(CostModel):
    """This model's scores are each head's, one after another. `main` is the trunk with the first head."""

    def __init__(self, main: CostModel, count: int) -> None:
        super().__init__(main.info)
        assert isinstance(main, EncoderDecoder)
        trunk = {id(module): module for name, module in main.named_children() if name not in main.HEAD}
        self.main = main
        self.others = nn.ModuleList(copy.deepcopy(main, dict(trunk)) for _ in range(count - 1))

    def trace(self, features: Tensor) -> Trace:
        rows = self.main.encode(features)
        models = [model for model in (self.main, *self.others) if isinstance(model, EncoderDecoder)]
        return Trace(torch.cat([model.decode(rows, features).scores for model in models], 1))


def jointly(training: TrainingRun, target: Device) -> TrainingRun:
    """Give a training run a head for each device of its examples. The run's own model gets that of `target`."""
    devices = list(dict.fromkeys([target, *(task.group.device for task in training.examples)]))
    examples = [task._replace(head=devices.index(task.group.device)) for task in training.examples]
    return training._replace(model=Heads(training.model, len(devices)), examples=examples)


def adapt(teacher: CostModel, examples: List[Examples], pool: Pool, seed: int, proceed: Proceed) -> CostModel:
    """Train a head for the new device, while a second goes on learning the teacher's scores in place of its records."""
    training = transfer.update(teacher, examples, seed)
    source = [task._replace(head=1) for task in transfer.labelled_by(teacher, pool.earlier)]
    recipe = replace(training.recipe, lists=2 * training.recipe.lists)
    TrainingRun(Heads(training.model, 2), examples + source, recipe, None, seed).run(proceed)
    return training.model
