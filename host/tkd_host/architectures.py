"""The teachers that `--arch` names, and the student of each."""

from __future__ import annotations

from msgspec.structs import replace

from tkd_core.bundle import Architecture
from tkd_core.errors import InputError

DEFAULT = "tiles"
TEACHERS = {
    "tiles": Architecture("tiles", width=64, heads=4, encoder_layers=3, decoder_layers=3),
    "tkd": Architecture("primitives", width=128, heads=8, encoder_layers=3, decoder_layers=3),
}


def teacher_architecture(name: str) -> Architecture:
    if name not in TEACHERS:
        raise InputError(f"there is no architecture {name!r}; choose from {', '.join(TEACHERS)}")
    return TEACHERS[name]


def student_architecture(teacher: Architecture) -> Architecture:
    """Fewer layers at the same width, so that the two models' attention maps compare."""
    return replace(teacher, encoder_layers=2, decoder_layers=2)
