"""The one training loop, for teachers, students and updates alike."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Callable, List, NamedTuple, Optional, Sequence

import numpy as np
import torch
from torch import Tensor

from tkd_core.bundle import ModelInfo
from tkd_core.records import Record, by_task
from tkd_host.learning.losses import attention_distance, attention_map, lambda_rank, log_speed_error
from tkd_host.learning.model import CostModel

DISTILLATION_WEIGHT = 0.5  # beta of equation 5
_TASKS, _LIST = 4, 24  # a step ranks this many programs, of each of this many tasks
_WARM_UP = 0.05


@dataclass(frozen=True)
class Plan:
    steps: int
    rate: float
    weight_decay: float = 0.0


class Examples(NamedTuple):
    """One task's programs on one device."""

    features: Tensor
    labels: Tensor


def make_examples(records: Sequence[Record], info: ModelInfo) -> List[Examples]:
    """Only the tasks that have something to rank."""
    examples = []
    for group in by_task(records):
        latencies = np.array([record.latency for record in group])
        if np.ptp(latencies) > 0:
            features = info.featurize([record.schedule for record in group], group[0].device)
            labels = (latencies.min() / latencies).clip(1e-6).astype(np.float32)
            examples.append(Examples(torch.from_numpy(features), torch.from_numpy(labels)))
    return examples


def fit(
    model: CostModel,
    examples: Sequence[Examples],
    plan: Plan,
    seed: int,
    teacher: Optional[CostModel] = None,
    proceed: Callable[[], bool] = lambda: True,
) -> None:
    """With a teacher, the model also learns its attention maps. `proceed` is asked before each step."""
    rng = np.random.default_rng(seed)
    sizes = np.sqrt([len(task.labels) for task in examples])
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=plan.weight_decay, fused=True)
    for step in range(plan.steps):
        if not proceed():
            return
        done = (step + 0.5) / plan.steps
        optimizer.param_groups[0]["lr"] = plan.rate * min(done / _WARM_UP, (1 + math.cos(math.pi * done)) / 2)
        lists = [_draw(examples[n], rng) for n in rng.choice(len(examples), _TASKS, p=sizes / sizes.sum())]
        optimizer.zero_grad()
        _loss(model, lists, teacher).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()


def _draw(task: Examples, rng: np.random.Generator) -> Examples:
    chosen = torch.from_numpy(rng.permutation(len(task.labels))[:_LIST])
    return Examples(task.features[chosen], task.labels[chosen])


def _loss(model: CostModel, lists: Sequence[Examples], teacher: Optional[CostModel]) -> Tensor:
    features = torch.cat([task.features for task in lists])
    features = features[:, : max(int(features.any(2).any(0).sum()), 1)]  # padding comes last, and costs time
    trace = model.trace(features)
    scores = trace.scores.split([len(task.labels) for task in lists])
    # The paper's model keeps the paper's loss.
    terms = [lambda_rank] if model.info.architecture.features == "primitives" else [lambda_rank, log_speed_error]
    loss = torch.stack([term(part, task.labels) for part, task in zip(scores, lists) for term in terms]).sum() / len(
        lists
    )
    if teacher is not None:
        with torch.no_grad():
            taught = teacher.trace(features)
        for ours, theirs in ((trace.encoded, taught.encoded), (trace.decoded, taught.decoded)):
            loss = loss + DISTILLATION_WEIGHT / 2 * attention_distance(ours, attention_map(theirs))
    return loss
