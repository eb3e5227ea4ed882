"""Residual MLPs side by side, which score each GPU kernel by itself. A student is one of them."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm, silu

from tkd_core.bundle import ModelInfo
from tkd_host.learning.model import CostModel, Trace


class _Linear(nn.Module):
    """One for each member, in a single product."""

    def __init__(self, members: int, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(members, inputs, outputs).uniform_(-1, 1) / inputs**0.5)
        self.bias = nn.Parameter(torch.zeros(members, 1, outputs))

    def forward(self, rows: Tensor) -> Tensor:
        return rows @ self.weight + self.bias


class Ensemble(CostModel):
    """`encoder_layers` counts its residual blocks."""

    def __init__(self, info: ModelInfo) -> None:
        super().__init__(info)
        shape = info.architecture
        self.embed = _Linear(shape.members, info.input_shape[-1], shape.width)
        square = shape.members, shape.width, shape.width
        self.blocks = nn.ModuleList(
            nn.Sequential(_Linear(*square), nn.SiLU(), _Linear(*square)) for _ in range(shape.encoder_layers)
        )
        self.decoder = nn.ModuleList(_Linear(*square) for _ in range(shape.decoder_layers - 1))
        self.head = _Linear(shape.members, shape.width, 1)

    def trace(self, features: Tensor) -> Trace:
        shape = self.info.architecture
        rows = self.embed(features.flatten(0, 1)[None])
        for block in self.blocks:
            rows = rows + block(layer_norm(rows, [shape.width]))
        for layer in self.decoder:
            rows = silu(layer(rows))
        # A mean by share of the work, which is the last column: logs of single kernels cannot teach how two compare.
        scores = self.head(rows).reshape(shape.members, -1, int(features.shape[1]))
        return Trace((scores * features[..., -1]).sum(2))
