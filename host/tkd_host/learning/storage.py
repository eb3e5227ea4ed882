"""Cost models on disk: safetensors for teachers and students, or a bundle, which holds the same weights."""

from __future__ import annotations

import hashlib
import json
from typing import Dict, Tuple

import safetensors.torch
import torch
from msgspec.structs import replace

from tkd_core.costmodel.bundle import ModelInfo, read_info, write_info
from tkd_core.errors import InputError
from tkd_core.system.files import PathLike, read_file
from tkd_core.system.limits import COST_MODEL_BYTES
from tkd_export import export_bundle, read_bundle
from tkd_host.learning.architectures import MODEL_CLASSES, build_model
from tkd_host.learning.model import CostModel

_MOST_LAYERS = 64
_HEADER_START = 8  # a safetensors file begins with the length of its JSON header


def to_safetensors(model: CostModel) -> bytes:
    """Give the file of a model's weights and description, which only a host can read."""
    return safetensors.torch.save(model.state_dict(), dict(write_info(model.info)))


def to_bundle(model: CostModel) -> bytes:
    """Give a model's ONNX bundle, which an agent can run, and a host can go on training."""
    return export_bundle(model, model.info)


def digest(model: CostModel) -> str:
    """Hash the weights alone, so that a model has one digest in both formats."""
    return hashlib.sha256(safetensors.torch.save(model.state_dict())).hexdigest()[:16]


def read_model(path: PathLike) -> CostModel:
    """Read a model's file, in either format."""
    return load_model(read_file(path, COST_MODEL_BYTES), str(path))


def load_model(content: bytes, name: str) -> CostModel:
    """Make a model from a file's content, in either format. A damaged one is refused by its `name`."""
    is_safetensors = content.startswith(b"{", _HEADER_START)
    info, weights = _read_safetensors(content, name) if is_safetensors else read_bundle(content, name)
    shape = info.architecture
    if shape.network not in MODEL_CLASSES:
        raise InputError(f"{name} holds the unknown network {shape.network!r}; install the TKD that made it")
    try:
        if max(shape.encoder_layers, shape.decoder_layers) > _MOST_LAYERS or shape.width % shape.heads:
            raise ValueError
        with torch.device("meta"):  # allocates nothing, whatever size the file claims
            model = build_model(replace(info, check=None, comparison=None))
        model.load_state_dict({key: weights[key].float().clone() for key in model.state_dict()}, assign=True)
        if not all(weight.isfinite().all() for weight in model.parameters()):
            raise ValueError
    except (ArithmeticError, KeyError, RuntimeError, ValueError):
        raise InputError(f"the weights in {name} are damaged; copy it again, or train it again") from None
    return model


def _read_safetensors(content: bytes, name: str) -> Tuple[ModelInfo, Dict[str, torch.Tensor]]:
    try:
        weights = safetensors.torch.load(content)
    except (KeyError, safetensors.SafetensorError):
        raise InputError(f"{name} is damaged or cut short; copy it again, or train it again") from None
    # The safetensors package reads metadata from files only.
    header_end = _HEADER_START + int.from_bytes(content[:_HEADER_START], "little")
    header = json.loads(content[_HEADER_START:header_end])
    return read_info(header.get("__metadata__") or {}, name), weights
