"""Adaptation in the style of Moses (Zhao and others, 2023): train a lottery ticket, and hide the device."""

from __future__ import annotations

from contextlib import ExitStack
from typing import List, Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from tkd_host.data.examples import Examples
from tkd_host.learning import transfer
from tkd_host.learning.methods.pool import Pool
from tkd_host.learning.model import CostModel, Trace, rows_present, without_padding
from tkd_host.learning.training import Proceed, TrainingRun

TRAINED_SHARE = 0.5
DECAY = 1e-4  # of the other weights, at each step
ADVERSARY_WEIGHT = 0.02
_SCORING_STEPS = 8
_SOURCE_PROGRAMS = 256


def adapt(teacher: CostModel, examples: List[Examples], pool: Pool, seed: int, proceed: Proceed) -> CostModel:
    """Train the winning weights of a copy of the teacher against a critic, while its other weights decay."""
    training = transfer.update(teacher, examples, seed)
    model, ticket = training.model, draw_ticket(training)
    with transfer.seeded(seed):
        opposed = Opposed(model, _source_vectors(teacher, pool.earlier, seed))

    def decay_and_proceed(done: float) -> bool:
        with torch.no_grad():
            for weight, wins in zip(model.parameters(), ticket):
                weight.mul_(torch.where(wins, 1, 1 - DECAY).to(weight.device))
        return proceed(done)

    with ExitStack() as hooks:
        for weight, wins in zip(model.parameters(), ticket):
            hooks.enter_context(weight.register_hook(lambda gradient, wins=wins: gradient * wins.to(gradient.device)))
        training._replace(model=opposed).run(decay_and_proceed)
    return model


def draw_ticket(training: TrainingRun) -> List[Tensor]:
    """Mark the weights of each parameter that are trained: those with the highest |weight x gradient| of all."""
    gradients = training.gradients(_SCORING_STEPS)
    merits = [(weight.detach() * gradient).abs() for weight, gradient in zip(training.model.parameters(), gradients)]
    threshold = np.quantile(torch.cat([merit.flatten() for merit in merits]).numpy(), 1 - TRAINED_SHARE)
    return [merit > threshold for merit in merits]


class Opposed(CostModel):
    """A critic learns to tell the model's hidden vectors from the source's, and the model learns to foil it."""

    def __init__(self, model: CostModel, source: Tensor) -> None:
        super().__init__(model.info)
        width = source.shape[-1]
        self.model, self.source = model, nn.Buffer(source)
        self.critic = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 32), nn.ReLU(), nn.Linear(32, 1))

    def trace(self, features: Tensor) -> Trace:
        trace = self.model.trace(features)
        target = _vectors(trace, features)
        target = 2 * target.detach() - target  # the same value, with its gradient reversed
        error = softplus(self.critic(self.source)).mean() + softplus(-self.critic(target)).mean()
        return trace._replace(penalty=ADVERSARY_WEIGHT * error)


def _vectors(trace: Trace, features: Tensor) -> Tensor:
    """Take the mean of each program's hidden rows."""
    assert trace.hidden is not None
    present = rows_present(features)[..., None]
    return ((trace.hidden * present).sum(-2) / present.sum(-2).clamp(min=1)).flatten(0, -2)


@torch.no_grad()
def _source_vectors(teacher: CostModel, tasks: Sequence[Examples], seed: int) -> Tensor:
    rng = np.random.default_rng(seed)
    drawn = [tasks[number] for number in rng.integers(len(tasks), size=_SOURCE_PROGRAMS)]
    rows = np.concatenate([task.features(task.draw(1, rng)) for task in drawn])
    features = torch.from_numpy(without_padding(rows))
    return _vectors(teacher.trace(features), features)
