"""The paper's two losses, and a regression that goes beyond it."""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, normalize, smooth_l1_loss


def lambda_rank(scores: Tensor, labels: Tensor) -> Tensor:
    """Over the programs of one task. A label is the task's best latency over the program's."""
    places = torch.arange(1, len(scores) + 1, dtype=scores.dtype)
    inverse_discounts = 1 / torch.log2(1 + places)
    gains = 2**labels - 1
    gains = gains / (gains.sort(descending=True).values * inverse_discounts).sum()
    by_score = inverse_discounts[scores.detach().argsort(descending=True).argsort()]
    weights = (by_score[:, None] - by_score).abs() * (gains[:, None] - gains).clamp(min=0)
    return -(weights * logsigmoid(scores[:, None] - scores)).sum() / math.log(2)


def log_speed_error(scores: Tensor, labels: Tensor) -> Tensor:
    """Pulls scores to twice the logarithm of speed, plus any constant. LambdaRank learns little from slow programs."""
    errors = scores - 2 * labels.log()
    return smooth_l1_loss(errors, errors.mean().expand_as(errors), beta=0.3)


def attention_map(rows: Tensor) -> Tensor:
    """Equation 4: [program, row, width] to one unit vector a program."""
    return normalize(rows.square().sum(1), dim=-1)


def attention_distance(student_rows: Tensor, teacher_map: Tensor) -> Tensor:
    return (attention_map(student_rows) - teacher_map).norm(dim=-1).mean()
