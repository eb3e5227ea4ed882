"""TLP (Zhai and others, 2023), the baseline that the TKD paper compares with."""

from __future__ import annotations

from torch import Tensor, nn

from tkd_core.costmodel.bundle import ModelInfo
from tkd_host.learning.architectures.attention import SelfAttention, padding_bias
from tkd_host.learning.architectures.layers import distinct_rows, mlp, positions_for
from tkd_host.learning.model import EncoderDecoder, Trace, rows_present


class Tlp(EncoderDecoder):
    """This model sums a score for each step. Its architecture's `decoder_layers` counts its residual blocks."""

    HEAD = ("blocks", "decoder", "head")

    def __init__(self, info: ModelInfo) -> None:
        super().__init__(info)
        shape, width = info.architecture, info.architecture.width
        self.embed = mlp(info.input_shape[-1], width // 4, width // 2, width, width)
        self.positions = positions_for(info)
        self.attention = SelfAttention(width, shape.heads)
        self.blocks = nn.ModuleList(mlp(width, width) for _ in range(shape.decoder_layers))
        self.decoder = mlp(width, width // 2, width // 4)
        self.head = nn.Linear(width // 4, 1)

    def encode(self, features: Tensor) -> Tensor:
        distinct, expand = distinct_rows(features)
        rows = self.positions(expand(self.embed(distinct)))
        return rows + self.attention.attend(rows, padding_bias(features))

    def decode(self, rows: Tensor, features: Tensor) -> Trace:
        encoded, present = rows, rows_present(features)[..., None]
        for block in self.blocks:
            rows = rows + block(rows)
        rows = self.decoder(rows)
        return Trace((self.head(rows) * present).sum((1, 2))[None], (encoded * present, rows * present), rows)
