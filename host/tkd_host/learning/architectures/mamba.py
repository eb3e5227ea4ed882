"""A cost model in the style of TCL (Shen and others, 2026): a selective state-space block over a program's steps."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, silu, softplus

from tkd_core.costmodel.bundle import ModelInfo
from tkd_host.learning.architectures.layers import mlp
from tkd_host.learning.model import EncoderDecoder, Trace, rows_present

_STATE, _WINDOW, _STEP_RANK = 8, 4, 8


def selective_scan(signal: Tensor, step: Tensor, decay: Tensor, write: Tensor, read: Tensor) -> Tensor:
    """Compute state = exp(step decay) state + step write signal at each row, and give read . state.

    `signal` and `step` are [program, row, width], `write` and `read` [program, row, state], and `decay` [state, width].
    Row by row, the state stays in the cache, and the loop unrolls into operators that any ONNX Runtime has.
    """
    state, outputs = None, []
    rows = (
        part.unbind(1) for part in ((step * signal)[:, :, None], step[:, :, None], write[..., None], read[..., None])
    )
    for amount, own_step, own_write, own_read in zip(*rows):
        added = own_write * amount
        state = added if state is None else (own_step * decay).exp() * state + added
        outputs.append((own_read * state).sum(1))
    return torch.stack(outputs, 1)


class _Block(nn.Module):
    """It looks only backwards, so the padding after a program's rows changes nothing."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.signal, self.gate, self.mix = (nn.Linear(width, width, bias=False) for _ in range(3))
        self.window = nn.Conv1d(width, width, _WINDOW, groups=width)
        self.write, self.read = (nn.Linear(width, _STATE, bias=False) for _ in range(2))
        self.step = nn.Sequential(nn.Linear(width, _STEP_RANK, bias=False), nn.Linear(_STEP_RANK, width, bias=False))
        # Steps from 0.001 to 0.1, against decays from 1 to 8, remember from one row to all of them.
        self.step_bias = nn.Parameter(torch.logspace(-3, -1, width).expm1().log())
        self.log_decay = nn.Parameter(torch.arange(1.0, _STATE + 1).log()[:, None].repeat(1, width))
        self.skip = nn.Parameter(torch.ones(width))

    def forward(self, rows: Tensor) -> Tensor:
        normal = self.norm(rows)
        signal = silu(self.window(pad(self.signal(normal).transpose(1, 2), (_WINDOW - 1, 0))).transpose(1, 2))
        step = softplus(self.step(signal) + self.step_bias)
        scanned = selective_scan(signal, step, -self.log_decay.exp(), self.write(signal), self.read(signal))
        return rows + self.mix((scanned + self.skip * signal) * silu(self.gate(normal)))


class Mamba(EncoderDecoder):
    """This model reads a program's steps in order, and sums a score for each."""

    def __init__(self, info: ModelInfo) -> None:
        super().__init__(info)
        shape, width = info.architecture, info.architecture.width
        self.embed = mlp(info.input_shape[-1], width // 2, width)
        self.encoder = nn.Sequential(*(_Block(width) for _ in range(shape.encoder_layers)))
        self.decoder = mlp(*[width] * (shape.decoder_layers - 1))
        self.head = nn.Sequential(*mlp(width, width // 2), nn.Linear(width // 2, 1))

    def encode(self, features: Tensor) -> Tensor:
        return self.encoder(self.embed(features))

    def decode(self, rows: Tensor, features: Tensor) -> Trace:
        present, decoded = rows_present(features)[..., None], self.decoder(rows)
        return Trace((self.head(decoded) * present).sum((1, 2))[None], (rows * present, decoded * present), decoded)
