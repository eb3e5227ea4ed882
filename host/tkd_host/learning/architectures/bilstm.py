"""The model of Verma and others (2023): bidirectional LSTMs, and attention over their outputs."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from tkd_core.costmodel.bundle import ModelInfo
from tkd_host.learning.architectures.attention import SelfAttention, padding_bias
from tkd_host.learning.architectures.layers import mlp
from tkd_host.learning.model import EncoderDecoder, Trace, rows_present


def _reversal(present: Tensor) -> Tensor:
    """Give [program, row, row] matrices that turn each program's rows round, and leave the padding after them."""
    places = present.cumsum(1)
    return (places[:, :, None] + places[:, None] == places[:, -1:, None] + 1) * present[:, :, None] * present[:, None]


class _Bidirectional(nn.Module):
    """Torch's own bidirectional LSTM would begin its backward pass in the padding."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.forwards, self.backwards = (nn.LSTM(width, width // 2, batch_first=True) for _ in range(2))

    def forward(self, rows: Tensor, reversal: Tensor) -> Tensor:
        return torch.cat([self.forwards(rows)[0], reversal @ self.backwards(reversal @ rows)[0]], 2)


class BiLstm(EncoderDecoder):
    """This model estimates a program's label. Its score is twice that, which falls as the search expects."""

    def __init__(self, info: ModelInfo) -> None:
        super().__init__(info)
        shape, width = info.architecture, info.architecture.width
        self.embed = nn.Sequential(*mlp(info.input_shape[-1], width), nn.LayerNorm(width))
        self.encoder = nn.ModuleList(_Bidirectional(width) for _ in range(shape.encoder_layers))
        self.attention = SelfAttention(width, shape.heads)
        self.decoder = mlp(*[width] * shape.decoder_layers)
        self.head = nn.Linear(width, 1)

    def encode(self, features: Tensor) -> Tensor:
        rows, reversal = self.embed(features), _reversal(rows_present(features))
        for layer in self.encoder:
            rows = rows + layer(rows, reversal)
        return rows + self.attention.attend(rows, padding_bias(features))

    def decode(self, rows: Tensor, features: Tensor) -> Trace:
        present, decoded = rows_present(features)[..., None], self.decoder(rows)
        labels = (self.head(decoded) * present).sum((1, 2)) / present.sum((1, 2)).clamp(min=1)
        return Trace(2 * labels[None], (rows * present, decoded * present), decoded)
