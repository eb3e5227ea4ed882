"""The paper's two losses."""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, normalize


def lambda_rank(scores: Tensor, labels: Tensor) -> Tensor:
    """Over the programs of one task. A label is the task's best latency over the program's."""
    places = torch.arange(1, len(scores) + 1, dtype=scores.dtype)
    inverse_discounts = 1 / torch.log2(1 + places)
    gains = 2**labels - 1
    gains = gains / (gains.sort(descending=True).values * inverse_discounts).sum()
    by_score = inverse_discounts[scores.detach().argsort(descending=True).argsort()]
    weights = (by_score[:, None] - by_score).abs() * (gains[:, None] - gains).clamp(min=0)
    return -(weights * logsigmoid(scores[:, None] - scores)).sum() / math.log(2)


def attention_map(rows: Tensor) -> Tensor:
    """Equation 4: [program, row, width] to one unit vector a program."""
    return normalize(rows.square().sum(1), dim=-1)


def attention_distance(student_rows: Tensor, teacher_map: Tensor) -> Tensor:
    return (attention_map(student_rows) - teacher_map).norm(dim=-1).mean()
