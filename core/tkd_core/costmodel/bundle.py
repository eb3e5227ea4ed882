"""What a cost model says about itself, in a bundle's metadata or a model file's."""

from __future__ import annotations

from pathlib import Path
from typing import List, Mapping, Optional, Sequence, Tuple

import msgspec
import numpy as np
from msgspec import Struct

from tkd_core.costmodel.comparison import StudentComparison
from tkd_core.errors import InputError, check_version
from tkd_core.features import FEATURE_SETS
from tkd_core.hardware.device import Device, Kind
from tkd_core.ir.schedule import Schedule

FORMAT_VERSION = 1
METADATA_KEY = "tkd"
OPSET, IR_VERSION = 13, 7  # ONNX Runtime 1.11, the last for JetPack 4, loads these
INPUT, OUTPUT = "features", "scores"
SHIPPED_STUDENTS = {kind: Path(__file__).parents[1] / "shipped" / f"{kind}-student.onnx" for kind in ("cpu", "gpu")}


class Architecture(Struct, frozen=True):
    """This is the shape of a cost model. `features` names its feature set, and `network` its torch module."""

    features: str
    width: int
    heads: int
    encoder_layers: int
    decoder_layers: int
    network: str = "attention"
    members: int = 1  # of an ensemble
    positions: bool = False  # attention is told each row's place


class CheckVector(Struct, frozen=True):
    """These are inputs, and the scores that torch gave them. An agent trusts a bundle only if it gets the same."""

    features: List[List[List[float]]]
    scores: List[float]


class ModelInfo(Struct, frozen=True):
    """Every model's file has this description: what the model reads, and what it has learned from."""

    version: int
    architecture: Architecture
    feature_version: int
    kind: Kind
    devices: Tuple[str, ...] = ()  # that it was trained on, its ancestors' included
    tasks: Tuple[str, ...] = ()
    parent: Optional[str] = None  # a digest of the model that it was distilled or exported from
    check: Optional[CheckVector] = None
    fingerprints: Tuple[str, ...] = ()  # of its tasks, whose keys may differ in another log
    hardware: Tuple[Device, ...] = ()  # the descriptions of its devices
    comparison: Optional[StudentComparison] = None  # only in the bundle that an adapting job sends or writes

    def featurize(self, schedules: Sequence[Schedule], device: Device) -> np.ndarray:
        """Compute the [program, row, column] features that this model reads."""
        self.require_kind(device.kind)
        return FEATURE_SETS[self.architecture.features].extract(schedules, device)

    def knows(self, task: str, fingerprint: Optional[str]) -> bool:
        """Say whether the model was trained on a task, under this key or another."""
        return task in self.tasks or fingerprint in self.fingerprints

    def require_kind(self, kind: Kind) -> None:
        """Refuse to use a CPU's model for a GPU, or the reverse."""
        if kind != self.kind:
            mine, theirs = self.kind.upper(), kind.upper()
            raise InputError(
                f"a {mine} cost model cannot score {theirs} programs; use the shipped {theirs} model, "
                f"or train one on {theirs} records"
            )

    @property
    def input_shape(self) -> Tuple[int, ...]:
        """One program's features have these rows and columns."""
        return self.featurize([], Device("", self.kind, "")).shape[1:]


class _Versioned(Struct):
    version: int


def write_info(info: ModelInfo) -> Mapping[str, str]:
    """Give the metadata in which a file stores a description."""
    return {METADATA_KEY: msgspec.json.encode(info).decode()}


def read_info(metadata: Mapping[str, str], name: str) -> ModelInfo:
    """Read a file's description, and refuse a model whose features this TKD does not compute."""
    try:
        check_version(name, msgspec.json.decode(metadata[METADATA_KEY], type=_Versioned).version, FORMAT_VERSION)
        info = msgspec.json.decode(metadata[METADATA_KEY], type=ModelInfo)
    except (KeyError, RecursionError, UnicodeError, msgspec.DecodeError):
        raise InputError(f"{name} is not a TKD cost model; make one with `tkd train` and `tkd export`") from None
    features = FEATURE_SETS.get(info.architecture.features)
    if features is None or features.version != info.feature_version:
        known = f"version {features.version}" if features else "no such features"
        raise InputError(
            f"{name} needs the features {info.architecture.features} version {info.feature_version}, and this TKD "
            f"computes {known}; train it again with this TKD, or install the TKD that made it"
        )
    return info


def scores_agree(found: np.ndarray, expected: np.ndarray) -> bool:
    """Say whether two runtimes gave the same scores, but for rounding."""
    return found.shape == expected.shape and bool(np.allclose(found, expected, rtol=1e-3, atol=1e-3))
