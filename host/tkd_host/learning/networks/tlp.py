"""TLP (Zhai and others, 2023), the baseline that the TKD paper compares with."""

from __future__ import annotations

from typing import List

from torch import Tensor, nn

from tkd_core.bundle import ModelInfo
from tkd_host.learning.model import CostModel, Trace
from tkd_host.learning.networks.attention import MASKED, SelfAttention, rows_present


def _mlp(*widths: int) -> nn.Sequential:
    layers: List[nn.Module] = []
    for inputs, outputs in zip(widths, widths[1:]):
        layers += [nn.Linear(inputs, outputs), nn.ReLU()]
    return nn.Sequential(*layers)


class Tlp(CostModel):
    """`decoder_layers` counts its residual blocks."""

    def __init__(self, info: ModelInfo) -> None:
        super().__init__(info)
        shape, width = info.architecture, info.architecture.width
        self.embed = _mlp(info.input_shape[-1], width // 4, width // 2, width, width)
        self.attention = SelfAttention(width, shape.heads)
        self.blocks = nn.ModuleList(_mlp(width, width) for _ in range(shape.decoder_layers))
        self.decoder = _mlp(width, width // 2, width // 4)
        self.head = nn.Linear(width // 4, 1)

    def trace(self, features: Tensor) -> Trace:
        present = rows_present(features)[..., None]
        rows = self.embed(features)
        rows = encoded = rows + self.attention.attend(rows, (1 - present[..., 0]) * MASKED)
        for block in self.blocks:
            rows = rows + block(rows)
        rows = self.decoder(rows)
        return Trace((self.head(rows) * present).sum((1, 2))[None], (encoded * present, rows * present))
