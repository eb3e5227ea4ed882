"""Parts that several networks share."""

from __future__ import annotations

from typing import List

import torch
from torch import Tensor, nn


def mlp(*widths: int) -> nn.Sequential:
    layers: List[nn.Module] = []
    for inputs, outputs in zip(widths, widths[1:]):
        layers += [nn.Linear(inputs, outputs), nn.ReLU()]
    return nn.Sequential(*layers)


class MemberLinear(nn.Module):
    """One for each member of an ensemble, in a single product."""

    def __init__(self, members: int, inputs: int, outputs: int) -> None:
        super().__init__()
        self.in_features, self.out_features = inputs, outputs
        self.weight = nn.Parameter(torch.empty(members, inputs, outputs).uniform_(-1, 1) / inputs**0.5)
        self.bias = nn.Parameter(torch.zeros(members, 1, outputs))

    def forward(self, rows: Tensor) -> Tensor:
        return rows @ self.weight + self.bias
