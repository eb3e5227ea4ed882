"""Residual MLPs side by side, which score each GPU kernel by itself. A student is one of them."""

from __future__ import annotations

from torch import Tensor, nn
from torch.nn.functional import layer_norm, silu

from tkd_core.costmodel.bundle import ModelInfo
from tkd_host.learning.architectures.layers import MemberLinear
from tkd_host.learning.model import EncoderDecoder, Trace


class Ensemble(EncoderDecoder):
    """This is the GPU's model. Its architecture's `encoder_layers` counts each member's residual blocks."""

    def __init__(self, info: ModelInfo) -> None:
        super().__init__(info)
        shape = info.architecture
        self.embed = MemberLinear(shape.members, info.input_shape[-1], shape.width)
        square = shape.members, shape.width, shape.width
        self.blocks = nn.ModuleList(
            nn.Sequential(MemberLinear(*square), nn.SiLU(), MemberLinear(*square)) for _ in range(shape.encoder_layers)
        )
        self.decoder = nn.ModuleList(MemberLinear(*square) for _ in range(shape.decoder_layers - 1))
        self.head = MemberLinear(shape.members, shape.width, 1)

    def encode(self, features: Tensor) -> Tensor:
        rows = self.embed(features.flatten(0, 1)[None])
        for block in self.blocks:
            rows = rows + block(layer_norm(rows, [self.info.architecture.width]))
        return rows

    def decode(self, rows: Tensor, features: Tensor) -> Trace:
        for layer in self.decoder:
            rows = silu(layer(rows))
        # A mean by share of the work, which is the last column: logs of single kernels cannot teach how two compare.
        by_program = self.info.architecture.members, -1, int(features.shape[1])
        scores = (self.head(rows).reshape(by_program) * features[..., -1]).sum(2)
        return Trace(scores, hidden=rows.reshape(*by_program, self.info.architecture.width))
