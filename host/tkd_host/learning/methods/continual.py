"""Continual distillation in the style of TCL: an active column learns the device, and the knowledge base absorbs it."""

from __future__ import annotations

import copy
from contextlib import ExitStack
from functools import partial
from typing import Dict, List, Sequence, Tuple

import numpy as np
import torch
from torch import Tensor, nn

from tkd_host.data.examples import Examples
from tkd_host.learning import recipes, transfer
from tkd_host.learning.architectures.layers import MemberLinear
from tkd_host.learning.methods.pool import Pool
from tkd_host.learning.model import CostModel, Trace, without_padding
from tkd_host.learning.training import Proceed, TrainingRun

CONSOLIDATION = 10.0  # the weight of the elastic term
_LINK_WIDTH = 8
_PAIRS = 64  # that a weight's importance is estimated on


def adapt(base: CostModel, examples: List[Examples], pool: Pool, seed: int, proceed: Proceed) -> CostModel:
    """Train an active column on the measurements, and fold it into a copy of the base."""
    return compress(base, progress(base, examples, seed).run(proceed), pool, seed, proceed)


def progress(base: CostModel, examples: List[Examples], seed: int) -> TrainingRun:
    """Prepare the first phase, in which an active column learns the device beside the frozen base."""
    training = transfer.update(base, examples, seed)
    with transfer.seeded(seed):
        return training._replace(model=ActiveColumn(training.model, base))


def compress(base: CostModel, column: CostModel, pool: Pool, seed: int, proceed: Proceed) -> CostModel:
    """Run the second phase, in which a copy of the base learns the column's scores and keeps what it knew."""
    shape = base.info.architecture
    labelled = transfer.labelled_by(column, pool.here) + transfer.labelled_by(base, pool.distinguishable)
    folded = copy.deepcopy(base)
    folded.info = column.info
    elastic = Elastic(folded, importance(base, pool.earlier, seed))
    TrainingRun(elastic, labelled, recipes.compress(shape), None, seed).run(proceed)
    return folded


class _Link(nn.Module):
    """Its scale starts at 0, so the column starts as the base."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.adapter = nn.Sequential(nn.Linear(inputs, _LINK_WIDTH), nn.ReLU(), nn.Linear(_LINK_WIDTH, outputs))
        self.scale = nn.Parameter(torch.zeros(outputs))

    def forward(self, rows: Tensor) -> Tensor:
        return self.scale * self.adapter(rows)


class ActiveColumn(CostModel):
    """Each linear layer of this model also gets, through a link, the input of the frozen base's same layer."""

    def __init__(self, column: CostModel, base: CostModel) -> None:
        super().__init__(column.info)
        self.column, self.base = column, copy.deepcopy(base).requires_grad_(False)
        self.links = nn.ModuleList(_Link(layer.in_features, layer.out_features) for layer in _linear_layers(column))

    def trace(self, features: Tensor) -> Trace:
        heard: Dict[nn.Module, Tensor] = {}

        def listen(link: nn.Module, _: nn.Module, inputs: Tuple[Tensor], output: Tensor) -> None:
            heard[link] = link(*inputs)

        def tell(link: nn.Module, _: nn.Module, inputs: Tuple[Tensor], output: Tensor) -> Tensor:
            return output + heard[link]

        with ExitStack() as hooks:
            for link, frozen, active in zip(self.links, _linear_layers(self.base), _linear_layers(self.column)):
                hooks.enter_context(frozen.register_forward_hook(partial(listen, link)))
                hooks.enter_context(active.register_forward_hook(partial(tell, link)))
            self.base.trace(features)
            return self.column.trace(features)


def _linear_layers(model: CostModel) -> List[nn.Linear | MemberLinear]:
    return [module for module in model.modules() if isinstance(module, (nn.Linear, MemberLinear))]


def importance(model: CostModel, tasks: Sequence[Examples], seed: int) -> Tensor:
    """Estimate each weight's Fisher information for the gap between two programs' scores. It needs no label."""
    rng, weights = np.random.default_rng(seed), list(model.parameters())
    total = torch.zeros(sum(weight.numel() for weight in weights))
    for number in rng.integers(len(tasks), size=_PAIRS):
        pair = tasks[number].features(rng.choice(len(tasks[number].labels), 2, replace=False))
        gaps = model.trace(torch.from_numpy(without_padding(pair))).scores.diff()
        total += _flat(torch.autograd.grad(gaps.sum(), weights)).square() / len(gaps)
    return total / _PAIRS


class Elastic(CostModel):
    """This wrapper adds elastic weight consolidation: a weight is held where it was, by as much as it mattered."""

    def __init__(self, model: CostModel, importance: Tensor) -> None:
        super().__init__(model.info)
        self.model = model
        self.importance, self.rest = nn.Buffer(importance), nn.Buffer(_flat(list(model.parameters())).detach())

    def trace(self, features: Tensor) -> Trace:
        strain = (self.importance * (_flat(list(self.model.parameters())) - self.rest).square()).sum()
        return self.model.trace(features)._replace(penalty=CONSOLIDATION / 2 * strain)


def _flat(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors])
