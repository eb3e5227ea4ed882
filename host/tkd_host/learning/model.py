"""What every cost model offers."""

from __future__ import annotations

from typing import NamedTuple, Optional, Tuple

import numpy as np
import torch
from torch import Tensor, nn

from tkd_core.costmodel.bundle import ModelInfo


class Trace(NamedTuple):
    scores: Tensor  # [member, program]; each member of an ensemble learns by itself
    layers: Tuple[Tensor, ...] = ()  # [program, row, width], whose attention maps a student learns; zero in padding
    hidden: Optional[Tensor] = None  # [..., program, row, width], which the last layer reads
    penalty: Optional[Tensor] = None  # a term that the model adds to its own loss


class CostModel(nn.Module):
    def __init__(self, info: ModelInfo) -> None:
        super().__init__()
        self.info = info

    def trace(self, features: Tensor) -> Trace:
        raise NotImplementedError

    def forward(self, features: Tensor) -> Tensor:
        return self.trace(features).scores.mean(0)

    @torch.no_grad()
    def score(self, features: np.ndarray) -> np.ndarray:
        return torch.cat([self(batch) for batch in torch.from_numpy(without_padding(features)).split(1024)]).numpy()


class EncoderDecoder(CostModel):
    """A model that can be stored: a trunk, and a head that turns its rows into scores."""

    HEAD: Tuple[str, ...] = ("decoder", "head")  # the modules that `decode` uses

    def encode(self, features: Tensor) -> Tensor:
        """The trunk."""
        raise NotImplementedError

    def decode(self, rows: Tensor, features: Tensor) -> Trace:
        raise NotImplementedError

    def trace(self, features: Tensor) -> Trace:
        return self.decode(self.encode(features), features)


def rows_present(features: Tensor) -> Tensor:
    return (features.abs().sum(-1) > 0).float()


def without_padding(features: np.ndarray) -> np.ndarray:
    """Less the rows that no program has. They come last, change no score, and cost time."""
    return features[:, : max(np.count_nonzero(features.any(axis=(0, 2))), 1)]
