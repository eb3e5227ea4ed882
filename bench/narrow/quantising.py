"""The benchmark networks, quantised by ONNX Runtime as docs/quantised.md shows, and pictures to run them on."""

from __future__ import annotations

from pathlib import Path
from typing import Dict, Iterator, Optional, Sequence

import numpy as np
import onnx
from onnxruntime import quantization

from headline import prepare
from tkd_agent.frontend.inputs import load_arrays, save_arrays
from tkd_core.system.sessions import open_session

NETWORKS = "resnet18", "mobilenet-v2", "fastestdet", "minilm"
MODEL, ARRAYS = "model.onnx", "arrays.npz"

_OPSET = 13  # the first with a scale for each channel
_CALIBRATION = 32  # pictures


def pictures(shape: Sequence[int], count: int, seed: int) -> Iterator[np.ndarray]:
    """Yields normalised images of coloured clouds, grains and stripes, in which a classifier sees many classes."""
    rng = np.random.default_rng(seed)
    rows, columns = np.meshgrid(np.fft.fftfreq(shape[2]), np.fft.fftfreq(shape[3]), indexing="ij")
    for _ in range(count):
        stretched = np.hypot(rows * rng.lognormal(), columns * rng.lognormal()) + rng.uniform(0.002, 0.05)
        stripes = np.hypot(rows - rng.normal(0, 0.05), columns - rng.normal(0, 0.05)) + rng.uniform(0.002, 0.1)
        spectrum = stretched ** -rng.uniform(1, 2.5) / stripes
        fields = np.fft.ifft2(np.fft.fft2(rng.normal(size=shape)) * spectrum).real
        fields = np.tanh((fields - fields.mean()) / fields.std() * rng.lognormal())
        mixed = np.einsum("ij,njhw->nihw", rng.normal(0, 0.3, (3, 3)) + rng.normal(0, 0.6, 3), fields)
        yield np.clip(mixed + rng.normal(0, 0.5, (3, 1, 1)), -2.1, 2.6).astype(np.float32)


class _Samples(quantization.CalibrationDataReader):
    def __init__(self, name: str, shape: Sequence[int]) -> None:
        self._samples = ({name: picture} for picture in pictures(shape, _CALIBRATION, seed=0))

    def get_next(self) -> Optional[Dict[str, np.ndarray]]:
        return next(self._samples, None)


def prepare_both(name: str, models: Path, folder: Path) -> None:
    """Writes the model in `folder/float32` and in `folder/int8`, each with an input and ONNX Runtime's output."""
    given, int8 = folder / "float32", folder / "int8"
    prepare(name, models, given)
    if (int8 / ARRAYS).exists():
        return
    int8.mkdir(exist_ok=True)
    inputs = load_arrays(str(given / "inputs.npz"))
    if name == "minilm":
        quantization.quantize_dynamic(given / MODEL, int8 / MODEL)
    else:
        ((first, image),) = inputs.items()
        onnx.save(onnx.version_converter.convert_version(onnx.load(given / MODEL), _OPSET), int8 / MODEL)
        quantization.quant_pre_process(int8 / MODEL, int8 / MODEL, skip_symbolic_shape=True)
        options = {"per_channel": True, "activation_type": quantization.QuantType.QUInt8}
        quantization.quantize_static(int8 / MODEL, int8 / MODEL, _Samples(first, image.shape), **options)
        inputs = {first: next(pictures(image.shape, 1, seed=1))}
    save_arrays(int8 / "inputs.npz", inputs)
    save_arrays(int8 / ARRAYS, {**inputs, "": open_session(str(int8 / MODEL), 1).run(None, inputs)[0]})
