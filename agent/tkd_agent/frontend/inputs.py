"""The data that a network runs on: the user's, or seeded."""

from __future__ import annotations

import io
from pathlib import Path
from typing import Dict, Iterable, Mapping

import numpy as np

from tkd_agent.frontend.network import Inputs
from tkd_core.errors import InputError
from tkd_core.system.files import write_file

Arrays = Dict[str, np.ndarray]


def sample_inputs(inputs: Inputs, seed: int) -> Arrays:
    """Draws data for each input. Integers are 0 or 1, which suits indices, masks and token types alike."""
    rng = np.random.default_rng(seed)
    return {
        name: np.asarray(rng.normal(size=shape) if "float" in dtype else rng.integers(2, size=shape), dtype)
        for name, (dtype, shape) in inputs.items()
    }


def require_inputs(names: Iterable[str], inputs: Mapping[str, object]) -> None:
    """Refuses a name that is not one of the model's inputs."""
    for name in names:
        if name not in inputs:
            known = ", ".join(map(repr, inputs))
            raise InputError(f"the model has no input {name!r} after any --outputs and --fix; its inputs are {known}")


def fit(arrays: Mapping[str, np.ndarray], inputs: Inputs) -> Arrays:
    """Returns the arrays in the types that the model takes, or refuses one that does not fit its input."""
    require_inputs(arrays, inputs)
    fitted = {}
    for name, array in arrays.items():
        dtype, shape = inputs[name]
        if array.shape != shape or not np.can_cast(array.dtype, dtype, "same_kind"):
            raise InputError(f"input {name!r} takes {dtype} {shape}, not {array.dtype} {array.shape}; convert the data")
        fitted[name] = array.astype(dtype, order="C", copy=False)
    return fitted


def save_arrays(path: Path, arrays: Arrays) -> None:
    """Writes named arrays to one file. They are numbered, because a model's names are not fit for a zip's members."""
    content = io.BytesIO()
    np.savez(content, np.array(list(arrays), str), *arrays.values())
    write_file(path, content.getvalue())


def load_arrays(path: str) -> Arrays:
    """Reads what `save_arrays` wrote."""
    with np.load(path) as stored:
        names, *arrays = stored.values()
    return dict(zip(names.tolist(), arrays))
