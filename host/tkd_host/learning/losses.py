"""The paper's two losses, and two regressions.

Each list holds programs of one task. Scores are [..., list, program]; `real` is 0 where a short list is padded.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, normalize, smooth_l1_loss


def lambda_rank(scores: Tensor, labels: Tensor, real: Tensor) -> Tensor:
    """Penalise each misordered pair by the NDCG that it costs. A label is the best latency over the program's."""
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
    """Pull scores towards `wanted`, plus any constant for each list."""
    errors, counts = (scores - wanted) * real, real.sum(-1, keepdim=True)
    losses = smooth_l1_loss(errors, errors.sum(-1, keepdim=True) / counts * real, beta=0.3, reduction="none")
    return (losses / counts).sum(-1).mean()


def root_mean_square_error(scores: Tensor, labels: Tensor, real: Tensor) -> Tensor:
    """Pull scores towards the labels themselves."""
    return (((scores - labels) * real).square().sum((-1, -2)) / real.sum() + 1e-12).sqrt().mean()


def attention_map(rows: Tensor) -> Tensor:
    """Turn [program, row, width] into one unit vector a program, by the paper's equation 4."""
    return normalize(rows.square().sum(1), dim=-1)


def attention_distance(student_rows: Tensor, teacher_rows: Tensor) -> Tensor:
    """Give the mean distance between a student's attention maps and its teacher's."""
    return (attention_map(student_rows) - attention_map(teacher_rows)).norm(dim=-1).mean()
