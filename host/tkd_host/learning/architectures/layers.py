"""Parts that several architectures share."""

from __future__ import annotations

from typing import Callable, List, Tuple

import torch
from torch import Tensor, nn

from tkd_core.costmodel.bundle import ModelInfo

Expand = Callable[[Tensor], Tensor]  # from distinct rows to [program, row, width]


def unchanged(rows: Tensor) -> Tensor:
    """This is the `Expand` of rows that were never merged."""
    return rows


def distinct_rows(features: Tensor) -> Tuple[Tensor, Expand]:
    """Merge equal rows, and give the function that puts them back.

    A task's programs share most of their steps, so a layer that reads one row at a time need see each only once.
    """
    if torch.jit.is_tracing() or not features.is_cpu:  # a graph keeps plain operators, and a GPU need not wait
        return features, unchanged
    distinct, places = features.flatten(0, 1).unique(dim=0, return_inverse=True)
    return distinct, lambda rows: rows.index_select(0, places).unflatten(0, features.shape[:2])


def mlp(*widths: int) -> nn.Sequential:
    """Stack linear layers from each width to the next, each with a ReLU after it."""
    layers: List[nn.Module] = []
    for inputs, outputs in zip(widths, widths[1:]):
        layers += [nn.Linear(inputs, outputs), nn.ReLU()]
    return nn.Sequential(*layers)


class Positions(nn.Module):
    """This adds a learned vector for each row's place. Attention alone cannot tell which axis a step splits."""

    def __init__(self, rows: int, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(rows, width) / 2)

    def forward(self, rows: Tensor) -> Tensor:
        return rows + self.weight[: int(rows.shape[1])]


def positions_for(info: ModelInfo) -> nn.Module:
    """Give the layer that follows an embedding. It does nothing where the rows have no order that matters."""
    shape = info.architecture
    return Positions(info.input_shape[0], shape.width) if shape.positions else nn.Identity()


class MemberLinear(nn.Module):
    """This is a linear layer for each member of an ensemble, computed in a single product."""

    def __init__(self, members: int, inputs: int, outputs: int) -> None:
        super().__init__()
        self.in_features, self.out_features = inputs, outputs
        self.weight = nn.Parameter(torch.empty(members, inputs, outputs).uniform_(-1, 1) / inputs**0.5)
        self.bias = nn.Parameter(torch.zeros(members, 1, outputs))

    def forward(self, rows: Tensor) -> Tensor:
        return rows @ self.weight + self.bias
