"""What every cost model offers."""

from __future__ import annotations

from typing import NamedTuple, Optional, Tuple

import numpy as np
import torch
from torch import Tensor, nn

from tkd_core.costmodel.bundle import ModelInfo


class Trace(NamedTuple):
    """A forward pass gives these: the scores, and what the losses need from inside the model."""

    scores: Tensor  # [member, program]; each member of an ensemble learns by itself
    layers: Tuple[Tensor, ...] = ()  # [program, row, width], whose attention maps a student learns; zero in padding
    hidden: Optional[Tensor] = None  # [..., program, row, width], which the last layer reads
    penalty: Optional[Tensor] = None  # a term that the model adds to its own loss


class CostModel(nn.Module):
    """A cost model scores programs from their features. Higher is faster, and scores compare within one task only.

    A subclass implements `trace`, and `TrainingRun` can then train it. `info` says which features it reads, and what it
    has learned from.
    """

    def __init__(self, info: ModelInfo) -> None:
        super().__init__()
        self.info = info

    def trace(self, features: Tensor) -> Trace:
        """Run the model on [program, row, column] features, in which rows of zeros are padding."""
        raise NotImplementedError

    def forward(self, features: Tensor) -> Tensor:
        """Give one score a program. This is the function that a bundle holds."""
        return self.trace(features).scores.mean(0)

    @torch.no_grad()
    def score(self, features: np.ndarray) -> np.ndarray:
        """Score any number of programs, in NumPy and with no gradients."""
        return torch.cat([self(batch) for batch in torch.from_numpy(without_padding(features)).split(1024)]).numpy()


class EncoderDecoder(CostModel):
    """This is a cost model that can be stored: a trunk, and a head that turns its rows into scores.

    Each architecture is one. The other cost models only wrap one while it is trained.
    """

    HEAD: Tuple[str, ...] = ("decoder", "head")  # the modules that `decode` uses

    def encode(self, features: Tensor) -> Tensor:
        """Run the trunk, which turns each row of features into a hidden vector."""
        raise NotImplementedError

    def decode(self, rows: Tensor, features: Tensor) -> Trace:
        """Run the head on the trunk's `rows`. The `features` say which of them are padding."""
        raise NotImplementedError

    def trace(self, features: Tensor) -> Trace:
        return self.decode(self.encode(features), features)


def rows_present(features: Tensor) -> Tensor:
    """Give [program, row] numbers: 1 for a real row, and 0 for padding."""
    return (features.abs().sum(-1) > 0).float()


def without_padding(features: np.ndarray) -> np.ndarray:
    """Cut off the rows that no program has. They come last, change no score, and cost time."""
    return features[:, : max(np.count_nonzero(features.any(axis=(0, 2))), 1)]
