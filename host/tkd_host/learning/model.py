"""The cost model: a linear embedding, self-attention over a program's rows, and an MLP that scores them."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from tkd_core.bundle import ModelInfo

_MASKED = -1e4  # low enough for a softmax, and finite, so that a program with no rows still gets a score


class Trace(NamedTuple):
    scores: Tensor  # [program]
    encoded: Tensor  # [program, row, width], from the last attention layer; zero in padding rows
    decoded: Tensor  # the same, from the last wide layer of the MLP


class _EncoderLayer(nn.Module):
    """Plain matmul and softmax: torch's own attention does not export at opset 13."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.head_width = heads, width // heads
        self.norm = nn.LayerNorm(width)
        self.query, self.key, self.value, self.mix = (nn.Linear(width, width) for _ in range(4))
        self.feed = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width))

    def forward(self, rows: Tensor, bias: Tensor) -> Tensor:
        normed = self.norm(rows)
        query, key, value = (
            project(normed).reshape(-1, int(rows.shape[1]), self.heads, self.head_width).transpose(1, 2)
            for project in (self.query, self.key, self.value)
        )
        weights = (query @ key.transpose(2, 3) * self.head_width**-0.5 + bias[:, None, None, :]).softmax(-1)
        rows = rows + self.mix((weights @ value).transpose(1, 2).flatten(2))
        return rows + self.feed(rows)


class CostModel(nn.Module):
    def __init__(self, info: ModelInfo) -> None:
        super().__init__()
        self.info = info
        shape = info.architecture
        self.embed = nn.Linear(info.input_shape[-1], shape.width)
        self.encoder = nn.ModuleList(_EncoderLayer(shape.width, shape.heads) for _ in range(shape.encoder_layers))
        self.decoder = nn.ModuleList(nn.Linear(shape.width, shape.width) for _ in range(shape.decoder_layers - 1))
        self.head = nn.Linear(shape.width, 1)

    def trace(self, features: Tensor) -> Trace:
        present = (features.abs().sum(-1) > 0).float()
        bias = (1 - present) * _MASKED
        rows = self.embed(features)
        for layer in self.encoder:
            rows = layer(rows, bias)
        encoded = rows
        for layer in self.decoder:
            rows = layer(rows).relu()
        # The times of a program's parts add up, and a score is like the negative logarithm of a time.
        costs = self.head(rows)[..., 0] + bias
        largest = costs.max(1, keepdim=True).values
        scores = -(largest[:, 0] + (costs - largest).exp().sum(1).log())
        return Trace(scores, encoded * present[..., None], rows * present[..., None])

    def forward(self, features: Tensor) -> Tensor:
        return self.trace(features).scores

    @torch.no_grad()
    def score(self, features: np.ndarray) -> np.ndarray:
        return torch.cat([self(batch) for batch in torch.from_numpy(features).split(1024)]).numpy()
