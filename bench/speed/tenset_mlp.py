"""Trains TenSet-MLP (Zheng and others, 2021) on the folder of `lowered.py`, and writes it as ONNX."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import List

import numpy as np
import torch
from torch import Tensor, nn

from tkd_core.costmodel.metrics import evaluate_scores
from tkd_core.records.logs import read_logs
from tkd_core.system.files import write_file
from tkd_export.bundles import trace_to_onnx
from tkd_host.data.cache import Group
from tkd_host.data.examples import Examples, count_programs, examples_of
from tkd_host.learning import recipes
from tkd_host.learning.architectures import TEACHERS
from tkd_host.learning.architectures.layers import mlp
from tkd_host.learning.model import CostModel, Trace, rows_present
from tkd_host.learning.training import TrainingRun
from tkd_host.learning.transfer import new_model, seeded

_WIDTH, _ROWS = 256, 16


class TenSetMlp(CostModel):
    def __init__(self, maxima: Tensor) -> None:
        super().__init__(new_model(TEACHERS["tlp"], "cpu", 0).info)  # which nothing reads
        self.maxima = nn.Buffer(maxima)
        self.embed = mlp(len(maxima), _WIDTH, _WIDTH)
        self.blocks = nn.ModuleList(mlp(_WIDTH, _WIDTH) for _ in range(2))
        self.head = nn.Linear(_WIDTH, 1)

    def trace(self, features: Tensor) -> Trace:
        summed = (self.embed(features / self.maxima) * rows_present(features)[..., None]).sum(1)
        for block in self.blocks:
            summed = summed + block(summed)
        return Trace(self.head(summed).T)


def read_examples(folder: Path) -> List[Examples]:
    group, examples = Group.of(read_logs([folder / "records.json"]).records[0]), []
    for path in sorted(folder.glob("*.npz")):
        features, latencies = np.load(path).values()
        lowered = features.any(axis=(1, 2))
        padded = np.pad(features[lowered], ((0, 0), (0, _ROWS - features.shape[1]), (0, 0)))
        if lowered.sum() > 1:
            examples.append(examples_of(group, latencies[lowered], padded.__getitem__, np.flatnonzero(lowered)))
    return examples


def train(examples: List[Examples]) -> CostModel:
    """By TLP's recipe, which is TenSet's own: LambdaRank, Adam at 7e-4, and gradients clipped at 0.5."""
    maxima = np.max([np.abs(task.all_features()).max(axis=(0, 1)) for task in examples], axis=0)
    with seeded(0):
        model = TenSetMlp(torch.from_numpy(np.where(maxima > 0, maxima, 1)))
    return TrainingRun(
        model, examples, recipes.from_random_weights(TEACHERS["tlp"], count_programs(examples)), None, 0
    ).run()


def main(folder: Path, out: Path) -> None:
    examples = read_examples(folder)
    model = train(examples)
    fit = evaluate_scores((model.score(task.all_features()), 1 / task.labels) for task in examples)
    print(f"TenSet-MLP's tau on its training records is {fit.tau:.2f}")
    graph = trace_to_onnx(model, torch.from_numpy(examples[0].all_features()))
    graph.graph.input[0].type.tensor_type.shape.dim[1].dim_param = "statements"
    write_file(out, graph.SerializeToString())


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
