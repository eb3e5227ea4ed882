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
from tkd_host.learning.model import CostModel, Network, Trace
from tkd_host.learning.training import Proceed, TrainingRun


class Heads(CostModel):
    """Its scores are each head's, one after another. `kept` is the trunk with the first head."""

    def __init__(self, kept: CostModel, count: int) -> None:
        super().__init__(kept.info)
        assert isinstance(kept, Network)
        trunk = {id(module): module for name, module in kept.named_children() if name not in kept.HEAD}
        self.kept = kept
        self.others = nn.ModuleList(copy.deepcopy(kept, dict(trunk)) for _ in range(count - 1))

    def trace(self, features: Tensor) -> Trace:
        rows = self.kept.encode(features)
        networks = [network for network in (self.kept, *self.others) if isinstance(network, Network)]
        return Trace(torch.cat([network.decode(rows, features).scores for network in networks], 1))


def jointly(training: TrainingRun, kept: Device) -> TrainingRun:
    """With a head for each device of its examples."""
    devices = list(dict.fromkeys([kept, *(task.group.device for task in training.examples)]))
    examples = [task._replace(head=devices.index(task.group.device)) for task in training.examples]
    return training._replace(model=Heads(training.model, len(devices)), examples=examples)


def adapt(teacher: CostModel, examples: List[Examples], pool: Pool, seed: int, proceed: Proceed) -> CostModel:
    """The teacher's head goes on learning the teacher's scores, in the place of its records."""
    training = transfer.update(teacher, examples, seed)
    source = [task._replace(head=1) for task in transfer.labelled_by(teacher, pool.earlier)]
    plan = replace(training.plan, lists=2 * training.plan.lists)
    TrainingRun(Heads(training.model, 2), examples + source, plan, None, seed).run(proceed)
    return training.model
