"""The paper's model: a linear embedding, self-attention over a program's rows, and an MLP that scores them."""

from __future__ import annotations

from torch import Tensor, nn

from tkd_core.costmodel.bundle import ModelInfo
from tkd_host.learning.architectures.layers import positions_for
from tkd_host.learning.model import EncoderDecoder, Trace, rows_present

_MASKED = -1e4  # low enough for a softmax, and finite, so that a program with no rows still gets a score


def padding_bias(features: Tensor) -> Tensor:
    """Give [program, row] numbers to add before a softmax, so that it ignores the padding."""
    return (1 - rows_present(features)) * _MASKED


class SelfAttention(nn.Module):
    """This is attention in plain matmul and softmax, because torch's own does not export at opset 13."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.head_width = heads, width // heads
        self.query, self.key, self.value, self.mix = (nn.Linear(width, width) for _ in range(4))

    def attend(self, rows: Tensor, bias: Tensor) -> Tensor:
        """Mix each program's rows. `bias` masks the padding."""
        query, key, value = (
            project(rows).reshape(-1, int(bias.shape[1]), self.heads, self.head_width).transpose(1, 2)
            for project in (self.query, self.key, self.value)
        )
        weights = ((query * self.head_width**-0.5) @ key.transpose(2, 3) + bias[:, None, None, :]).softmax(-1)
        return self.mix((weights @ value).transpose(1, 2).flatten(2))


class _EncoderLayer(SelfAttention):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__(width, heads)
        self.norm = nn.LayerNorm(width)
        self.feed = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width))

    def forward(self, rows: Tensor, bias: Tensor) -> Tensor:
        rows = rows + self.attend(self.norm(rows), bias)
        return rows + self.feed(rows)


class Attention(EncoderDecoder):
    """This model gives each row a cost, and scores a program by their sum."""

    def __init__(self, info: ModelInfo) -> None:
        super().__init__(info)
        shape = info.architecture
        self.embed = nn.Linear(info.input_shape[-1], shape.width)
        self.positions = positions_for(info)
        self.encoder = nn.ModuleList(_EncoderLayer(shape.width, shape.heads) for _ in range(shape.encoder_layers))
        self.decoder = nn.ModuleList(nn.Linear(shape.width, shape.width) for _ in range(shape.decoder_layers - 1))
        self.head = nn.Linear(shape.width, 1)

    def encode(self, features: Tensor) -> Tensor:
        rows, bias = self.positions(self.embed(features)), padding_bias(features)
        for layer in self.encoder:
            rows = layer(rows, bias)
        return rows

    def decode(self, rows: Tensor, features: Tensor) -> Trace:
        encoded, present = rows, rows_present(features)[..., None]
        for layer in self.decoder:
            rows = layer(rows).relu()
        # The times of a program's parts add up, and a score is like the negative logarithm of a time.
        costs = self.head(rows)[..., 0] + padding_bias(features)
        largest = costs.max(1, keepdim=True).values
        scores = -(largest[:, 0] + (costs - largest).exp().sum(1).log())
        return Trace(scores[None], (encoded * present, rows * present), rows)
