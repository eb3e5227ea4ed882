"""The paper's two losses, and two regressions.

Each list holds programs of one task. Scores are [..., list, program]; `real` is 0 where a short list is padded.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, normalize, smooth_l1_loss


def lambda_rank(scores: Tensor, labels: Tensor, real: Tensor) -> Tensor:
    """A label is the task's best latency over the program's."""
    places = torch.arange(1, scores.shape[-1] + 1, dtype=scores.dtype, device=scores.device)
    inverse_discounts = 1 / torch.log2(1 + places)
    gains = (2**labels - 1) * real
    gains = gains / (gains.sort(descending=True).values * inverse_discounts).sum(-1, keepdim=True)
    by_score = inverse_discounts[scores.detach().masked_fill(real == 0, -math.inf).argsort(descending=True).argsort()]
    weights = _differences(by_score).abs() * (_differences(gains).clamp(min=0) * real[..., None, :])
    return -(weights * logsigmoid(_differences(scores))).sum((-1, -2)).mean() / math.log(2)


def _differences(values: Tensor) -> Tensor:
    return values[..., :, None] - values[..., None, :]


def offset_error(scores: Tensor, wanted: Tensor, real: Tensor) -> Tensor:
    """Pulls scores to `wanted`, plus any constant for each list."""
    errors, counts = (scores - wanted) * real, real.sum(-1, keepdim=True)
    losses = smooth_l1_loss(errors, errors.sum(-1, keepdim=True) / counts * real, beta=0.3, reduction="none")
    return (losses / counts).sum(-1).mean()


def root_mean_square_error(scores: Tensor, labels: Tensor, real: Tensor) -> Tensor:
    return (((scores - labels) * real).square().sum((-1, -2)) / real.sum() + 1e-12).sqrt().mean()


def attention_map(rows: Tensor) -> Tensor:
    """Equation 4: [program, row, width] to one unit vector a program."""
    return normalize(rows.square().sum(1), dim=-1)


def attention_distance(student_rows: Tensor, teacher_rows: Tensor) -> Tensor:
    return (attention_map(student_rows) - attention_map(teacher_rows)).norm(dim=-1).mean()
