"""The teachers that `--arch` names, the student of each, and the torch modules that implement them."""

from __future__ import annotations

from typing import Callable, Dict, Optional

from msgspec.structs import replace

from tkd_core.costmodel.bundle import Architecture, ModelInfo
from tkd_core.errors import InputError
from tkd_core.hardware.device import Kind
from tkd_host.learning.architectures.attention import Attention
from tkd_host.learning.architectures.bilstm import BiLstm
from tkd_host.learning.architectures.ensemble import Ensemble
from tkd_host.learning.architectures.mamba import Mamba
from tkd_host.learning.architectures.tlp import Tlp
from tkd_host.learning.model import EncoderDecoder

DEFAULT = "tiles"
TEACHERS = {
    "tiles": Architecture("cpu-tiles", width=64, heads=4, encoder_layers=3, decoder_layers=3),
    "tkd": Architecture("steps", width=128, heads=8, encoder_layers=3, decoder_layers=3, positions=True),
    "tlp": Architecture("steps", 256, heads=8, encoder_layers=1, decoder_layers=2, network="tlp", positions=True),
    "mamba": Architecture("steps", width=128, heads=1, encoder_layers=1, decoder_layers=3, network="mamba"),
    "bilstm": Architecture("steps-hardware", width=64, heads=2, encoder_layers=3, decoder_layers=3, network="bilstm"),
}
_GPU_TEACHERS = {
    "tiles": Architecture("gpu-tiles", 64, heads=1, encoder_layers=2, decoder_layers=2, network="ensemble", members=8)
}
_TILES = {"cpu": TEACHERS["tiles"].features, "gpu": _GPU_TEACHERS["tiles"].features}
MODEL_CLASSES: Dict[str, Callable[[ModelInfo], EncoderDecoder]] = {
    "attention": Attention,
    "bilstm": BiLstm,
    "ensemble": Ensemble,
    "mamba": Mamba,
    "tlp": Tlp,
}


def build_model(info: ModelInfo) -> EncoderDecoder:
    """Make the model that `info` describes, with random weights."""
    return MODEL_CLASSES[info.architecture.network](info)


def check_name(name: str, features: Optional[str] = None) -> None:
    """Refuse a name that `--arch` does not take, or `--features` that it cannot read."""
    if name not in TEACHERS:
        raise InputError(f"there is no architecture {name!r}; choose from {', '.join(TEACHERS)}")
    if features not in (None, "tiles", "steps"):
        raise InputError(f"there are no features {features!r}; choose tiles or steps")
    if (name, features) == ("tiles", "steps"):
        raise InputError("the tiles architecture reads only tiles; choose another one, such as tkd, to read steps")


def teacher_architecture(name: str, kind: Kind, features: Optional[str] = None) -> Architecture:
    """Give the teacher that `--arch name` and `--features` mean for a CPU, or for a GPU."""
    check_name(name, features)
    own = _GPU_TEACHERS.get(name, TEACHERS[name]) if kind == "gpu" else TEACHERS[name]
    return replace(own, features=_TILES[kind], positions=False) if features == "tiles" else own


def student_architecture(teacher: Architecture) -> Architecture:
    """Give the smaller architecture of a teacher's student.

    It has the teacher's width, so that it can start from the teacher's weights, and their attention maps compare.
    """
    if teacher.network == "ensemble":
        return replace(teacher, members=1)
    if teacher.network == "tlp":
        return replace(teacher, decoder_layers=1)
    return replace(teacher, encoder_layers=min(teacher.encoder_layers, 2), decoder_layers=2)
