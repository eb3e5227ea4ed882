"""The one training loop, for teachers, students and updates alike."""

from __future__ import annotations

import copy
import itertools
import math
from typing import Callable, Iterator, List, NamedTuple, Optional, Sequence, Tuple

import numpy as np
import torch
from torch import Tensor, nn

from tkd_host.data.examples import Examples
from tkd_host.learning.checkpoint import Checkpoint
from tkd_host.learning.losses import attention_distance, lambda_rank, offset_error, root_mean_square_error
from tkd_host.learning.model import CostModel, without_padding
from tkd_host.learning.processes import ALONE, ProcessGroup
from tkd_host.learning.recipes import TrainingRecipe

_WARM_UP = 0.05

Proceed = Callable[[float], bool]  # asked before each step, with the share that is done


class TrainingRun(NamedTuple):
    """This is a model that is ready to train, with all that its training needs. `transfer` makes them."""

    model: CostModel
    examples: List[Examples]
    recipe: TrainingRecipe
    teacher: Optional[CostModel]
    seed: int

    def run(
        self,
        proceed: Proceed = lambda _: True,
        checkpoint: Optional[Checkpoint] = None,
        processes: ProcessGroup = ALONE,
    ) -> CostModel:
        """Train the model in place, until the recipe's steps are done or `proceed` says no, and return it.

        A step's draws depend on nothing but its number, so a resumed run ends as an unbroken one would.
        """
        model, recipe, device = self.model.to(processes.device), self.recipe, processes.device
        steps = math.ceil(recipe.steps / processes.size)
        optimizer = torch.optim.AdamW(model.parameters(), weight_decay=recipe.weight_decay, fused=True)
        first = checkpoint.restore(model, optimizer) if checkpoint else 0
        objective = processes.in_step(_Objective(model, self.teacher, recipe).to(device))
        batches = self._batches(first, processes)
        try:
            for step in range(first, steps):
                if not proceed(step / steps):
                    break
                done = (step + 0.5) / steps
                optimizer.param_groups[0]["lr"] = recipe.rate * min(done / _WARM_UP, (1 + math.cos(math.pi * done)) / 2)
                optimizer.zero_grad()
                objective(*(part.to(device) for part in next(batches))).backward()
                nn.utils.clip_grad_norm_(model.parameters(), recipe.clip)
                optimizer.step()
                if checkpoint and checkpoint.due:
                    checkpoint.save(model, optimizer)
        except KeyboardInterrupt:
            if checkpoint:
                checkpoint.save(model, optimizer)
            raise
        optimizer.zero_grad()
        return model.cpu()

    def gradients(self, steps: int) -> List[Tensor]:
        """Sum each parameter's gradient over the first steps, and move no weight."""
        objective = _Objective(self.model, self.teacher, self.recipe)
        loss = torch.stack([objective(*batch) for batch in itertools.islice(self._batches(0, ALONE), steps)]).sum()
        return list(torch.autograd.grad(loss, list(self.model.parameters())))

    def _batches(self, first: int, processes: ProcessGroup) -> Iterator[List[Tensor]]:
        sizes = np.sqrt([len(task.labels) for task in self.examples])
        devices = np.unique([task.group.device.name for task in self.examples], return_inverse=True)[1]
        sizes /= np.sqrt(np.bincount(devices, sizes))[devices]  # a device with few tasks is not drowned by the others
        heads = [task.head for task in self.examples]
        sizes /= np.bincount(heads, sizes)[heads]  # every head gets as many lists
        for step in itertools.count(first):
            rng = np.random.default_rng([self.seed, step, processes.rank])
            tasks = [self.examples[n] for n in rng.choice(len(sizes), self.recipe.lists, p=sizes / sizes.sum())]
            yield list(map(torch.from_numpy, _draw(tasks, self.recipe, rng)))


def _draw(tasks: Sequence[Examples], recipe: TrainingRecipe, rng: np.random.Generator) -> Tuple[np.ndarray, ...]:
    """Draw a list of programs from each task.

    Return the features of them all, and [list, program] tables of their labels and of their places in the scores.
    """
    drawn = [task.draw(recipe.length, rng, recipe.balance) for task in tasks]
    features = without_padding(np.concatenate([task.features(chosen) for task, chosen in zip(tasks, drawn)]))
    if recipe.noise:
        noise = rng.standard_normal(features.shape, np.float32) * recipe.noise * features.any(2, keepdims=True)
        features[..., :-1] += noise[..., :-1]  # the last column weighs the rows
    lengths = np.array([len(chosen) for chosen in drawn])
    real = np.arange(lengths.max()) < lengths[:, None]
    labels, places = np.zeros(real.shape, np.float32), np.zeros(real.shape, int)
    labels[real] = np.concatenate([task.labels[chosen] for task, chosen in zip(tasks, drawn)])
    places[real] = np.arange(len(features))
    return features, labels, places + len(features) * np.array([[task.head] for task in tasks])


class _Objective(nn.Module):
    """The loss is a module, because DistributedDataParallel follows only what `forward` does."""

    def __init__(self, model: CostModel, teacher: Optional[CostModel], recipe: TrainingRecipe) -> None:
        super().__init__()
        self._model, self._recipe = model, recipe
        self._teacher = copy.deepcopy(teacher).requires_grad_(False) if teacher else None

    def forward(self, features: Tensor, labels: Tensor, places: Tensor) -> Tensor:
        recipe, trace, real = self._recipe, self._model.trace(features), (labels > 0).float()
        scores, terms = trace.scores[:, places], []
        if recipe.ranking:
            terms.append(recipe.ranking * lambda_rank(scores, labels, real))
        if recipe.regression:  # LambdaRank learns little from slow programs
            terms.append(recipe.regression * offset_error(scores, 2 * labels.clamp(min=1e-6).log(), real))
        if recipe.rmse:
            terms.append(recipe.rmse * root_mean_square_error(scores / 2, labels, real))
        if trace.penalty is not None:
            terms.append(trace.penalty)
        if self._teacher:
            taught = self._teacher.trace(features)
            if recipe.imitation:
                terms.append(recipe.imitation * offset_error(scores, taught.scores.mean(0)[places], real))
            terms += [recipe.attention / 2 * attention_distance(*pair) for pair in zip(trace.layers, taught.layers)]
        return torch.stack(terms).sum()
