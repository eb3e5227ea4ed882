"""What a cost model says about itself, in a bundle's metadata or a model file's."""

from __future__ import annotations

from pathlib import Path
from typing import List, Mapping, Optional, Sequence, Tuple

import msgspec
import numpy as np
from msgspec import Struct

from tkd_core.costmodel.comparison import Comparison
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
    features: str
    width: int
    heads: int
    encoder_layers: int
    decoder_layers: int
    network: str = "attention"
    members: int = 1  # of an ensemble


class CheckVector(Struct, frozen=True):
    """Inputs, and the scores that torch gave them."""

    features: List[List[List[float]]]
    scores: List[float]


class ModelInfo(Struct, frozen=True):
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
    comparison: Optional[Comparison] = None  # only in the bundle that an adapting job sends or writes

    def featurize(self, schedules: Sequence[Schedule], device: Device) -> np.ndarray:
        self.require_kind(device.kind)
        return FEATURE_SETS[self.architecture.features].extract(schedules, device)

    def knows(self, task: str, fingerprint: Optional[str]) -> bool:
        return task in self.tasks or fingerprint in self.fingerprints

    def require_kind(self, kind: Kind) -> None:
        if kind != self.kind:
            mine, theirs = self.kind.upper(), kind.upper()
            raise InputError(
                f"a {mine} cost model cannot score {theirs} programs; use the shipped {theirs} model, "
                f"or train one on {theirs} records"
            )

    @property
    def input_shape(self) -> Tuple[int, ...]:
        return self.featurize([], Device("", self.kind, "")).shape[1:]


class _Versioned(Struct):
    version: int


def write_info(info: ModelInfo) -> Mapping[str, str]:
    return {METADATA_KEY: msgspec.json.encode(info).decode()}


def read_info(metadata: Mapping[str, str], name: str) -> ModelInfo:
    """Refuses a model whose features this TKD does not compute."""
    try:
        check_version(name, msgspec.json.decode(metadata[METADATA_KEY], type=_Versioned).version, FORMAT_VERSION)
        info = msgspec.json.decode(metadata[METADATA_KEY], type=ModelInfo)
    except (KeyError, RecursionError, UnicodeError, msgspec.DecodeError):
        raise InputError(f"{name} is not a TKD cost model; make one with `tkd train` and `tkd export`") from None
    features = FEATURE_SETS.get(info.architecture.features)
    if features is None or features.version != info.feature_version:
        known = " and ".join(f"{key} version {value.version}" for key, value in FEATURE_SETS.items())
        raise InputError(
            f"{name} needs the features {info.architecture.features} version {info.feature_version}, and this TKD "
            f"computes {known}; train it again with this TKD, or install the TKD that made it"
        )
    return info


def scores_agree(found: np.ndarray, expected: np.ndarray) -> bool:
    return found.shape == expected.shape and bool(np.allclose(found, expected, rtol=1e-3, atol=1e-3))
