"""Models as people get them: PyTorch's default export of four common blocks, and files that are published."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import Any, Callable, Dict, List, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from zoo import Writer

# The options that each published file needs.
_PUBLISHED = {
    "fastestdet": "",
    "ultraface_rfb320": "",
    "openseeface_detect": "--shape batch_size=1",
    "silero_vad": "--shape input=1x576 --shape state=2x1x128 --fix sr=16000",
    "gtcrn_stream": "",
}


def _convolution(inputs: int, outputs: int, activation: Callable[[], nn.Module]) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), activation())


class DetectorHead(nn.Module):
    """Predicts each side of a box as a distribution, at two scales, and decodes the boxes on their grids."""

    def __init__(self) -> None:
        super().__init__()
        self.scales = nn.ModuleList(nn.Sequential(_convolution(32, 64, nn.SiLU), nn.Conv2d(64, 74, 1)) for _ in "ab")

    def forward(self, x: Tensor) -> Tensor:
        found = []
        for stride, layers in zip((8, 16), self.scales):
            sides, classes = layers(x).flatten(2).split([64, 10], 1)
            distances = (sides.unflatten(1, (4, 16)).softmax(2) * torch.arange(16.0)[:, None]).sum(2)
            rows, columns = torch.meshgrid(torch.arange(x.shape[2]), torch.arange(x.shape[3]), indexing="ij")
            centres = torch.stack([columns, rows]).flatten(1) + 0.5
            before, after = distances.chunk(2, 1)
            found.append(torch.cat([(centres - before) * stride, (centres + after) * stride, classes.sigmoid()], 1))
            x = functional.max_pool2d(x, 2)
        return torch.cat(found, 2)


class UNet(nn.Module):
    """Rises once by a transposed convolution, and once by interpolation."""

    def __init__(self) -> None:
        super().__init__()
        self.down = nn.ModuleList(_convolution(*sizes, nn.ReLU) for sizes in ((3, 16), (16, 32), (32, 64)))
        self.up = nn.ModuleList(_convolution(*sizes, nn.ReLU) for sizes in ((64, 32), (48, 16)))
        self.rise, self.classes = nn.ConvTranspose2d(64, 32, 2, 2), nn.Conv2d(16, 2, 1)

    def forward(self, x: Tensor) -> Any:
        top = self.down[0](x)
        middle = self.down[1](functional.max_pool2d(top, 2))
        bottom = self.down[2](functional.max_pool2d(middle, 2))
        middle = self.up[0](torch.cat([middle, self.rise(bottom)], 1))
        top = self.up[1](torch.cat([top, functional.interpolate(middle, scale_factor=2, mode="bilinear")], 1))
        return self.classes(top)


def _transformer_block() -> nn.Module:
    return nn.TransformerEncoderLayer(256, 4, 1024, activation="gelu", batch_first=True)


def _export(make: Callable[[], nn.Module], shape: Sequence[int], path: Path) -> None:
    torch.manual_seed(0)
    torch.onnx.export(make().eval(), (torch.zeros(*shape),), path, verbose=False)


def _published(source: Path, options: str, path: Path) -> List[str]:
    path.write_bytes(source.read_bytes())
    return options.split()


def published_in(folder: Path) -> Dict[str, Writer]:
    """Returns the writers of the published files, which lie in that folder."""
    return {f"`{name}`": partial(_published, folder / f"{name}.onnx", options) for name, options in _PUBLISHED.items()}


FROM_PYTORCH: Dict[str, Writer] = {
    "A detector's head": partial(_export, DetectorHead, (1, 32, 40, 40)),
    "A U-Net": partial(_export, UNet, (1, 3, 128, 128)),
    "A transformer block": partial(_export, _transformer_block, (1, 64, 256)),
    "An LSTM of two layers": partial(_export, partial(nn.LSTM, 40, 128, 2, batch_first=True), (1, 50, 40)),
}
