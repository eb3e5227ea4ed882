"""Faults are planted in the weights and the outputs of real libraries, and the check must catch every one."""

import itertools
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from samples import onnx_model
from tkd_agent.engines.protocol import load_compiler
from tkd_agent.graph.assembly import build_untuned
from tkd_agent.jobs.preparing import store_networks
from tkd_agent.measure.libraries import open_library
from tkd_agent.verify.compare import reference_of

pytestmark = pytest.mark.engine
node = helper.make_node
CHANNELS, SIDE = 12, 10
OUTPUTS = {"image": "f4", "masked": "f4", "probabilities": "f4", "labels": "i8", "counts": "i8"}


def network_with_every_kind_of_output():
    """An image, logits of which half are masked, a softmax, a map of labels, and integers of very different sizes."""
    mask = np.where(np.arange(CHANNELS) % 2, 0, -1e9).astype("f4")
    nodes = [
        node("Conv", ["x", "first", "first_bias"], ["a"], pads=[1] * 4),
        node("Tanh", ["a"], ["b"]),
        node("Conv", ["b", "second", "second_bias"], ["image"], pads=[1] * 4),
        node("ArgMax", ["image"], ["labels"], axis=1),
        node("Flatten", ["image"], ["c"]),
        node("Gemm", ["c", "matrix", "last_bias"], ["logits"], transB=1),
        node("Constant", [], ["mask"], value=numpy_helper.from_array(mask)),
        node("Add", ["logits", "mask"], ["masked"]),
        node("Softmax", ["logits"], ["probabilities"]),
        node("Constant", [], ["offsets"], value=numpy_helper.from_array(np.array([[30000, 0]]))),
        node("ArgMax", ["logits"], ["best"], axis=1),
        node("Add", ["best", "offsets"], ["counts"]),
    ]
    weights = {
        "first": (CHANNELS, 3, 3, 3),
        "second": (CHANNELS, CHANNELS, 3, 3),
        "matrix": (CHANNELS, CHANNELS * SIDE**2),
    }
    weights.update({f"{layer}_bias": (CHANNELS,) for layer in ("first", "second", "last")})
    model = onnx.load_from_string(onnx_model(nodes, {"x": (1, 3, SIDE, SIDE)}, weights))
    kinds = {"f4": TensorProto.FLOAT, "i8": TensorProto.INT64}
    del model.graph.output[:]
    model.graph.output.extend(helper.make_tensor_value_info(name, kinds[kind], None) for name, kind in OUTPUTS.items())
    return model


class Bench:
    def __init__(self, folder):
        model = network_with_every_kind_of_output()
        self.weights = {weight.name: numpy_helper.to_array(weight) for weight in model.graph.initializer}
        (network,) = store_networks(["every kind"], [model.SerializeToString()], {}, folder)
        self.path, self._copies = folder / "library.so", itertools.count()
        build_untuned(network, load_compiler().describe_device("cpu", 1), str(self.path))
        self.reference = reference_of(network, 0)

    def run(self, path):
        return list(map(open_library(path), self.reference.inputs))

    def patched(self, old, new):
        """A copy of the library in which some weights have other values, wherever its layout has put them."""
        content = bytearray(self.path.read_bytes())
        for before, after in zip(np.ravel(old), np.ravel(new)):
            place = self.path.read_bytes().index(before.tobytes())
            content[place : place + 4] = np.float32(after).tobytes()
        path = Path(f"{self.path}.{next(self._copies)}.so")
        path.write_bytes(content)
        return path


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    return Bench(tmp_path_factory.mktemp("faults"))


def faults_of_weights(weights):
    for name in ("first_bias", "second_bias", "last_bias"):
        yield f"{name} is dropped", weights[name], 0 * weights[name]
        for channel in range(CHANNELS):
            yield f"{name} is dropped in channel {channel}", weights[name][channel], 0
    for name in ("first", "second"):
        filters = weights[name]
        for channel in range(CHANNELS - 1):
            pair = filters[channel : channel + 2]
            yield f"{name} has channels {channel} and {channel + 1} swapped", pair, pair[::-1]
        yield f"one of {name}'s filters is mirrored", filters[0], filters[0, :, :, ::-1]
        yield f"one of {name}'s filters lacks its last row", filters[1, :, -1], 0 * filters[1, :, -1]
        yield f"{name} has a wrong sign in one tap", filters[2, 1, 1, 1], -filters[2, 1, 1, 1]


def faults_of_outputs():
    """Each is an output's name, a place in it, and what goes there."""
    everything = slice(None)
    for channel, edge in itertools.product(range(0, CHANNELS, 2), (0, -1)):
        yield "image", (0, channel, edge), lambda y, c=channel, e=edge: y[0, c, 1 if e == 0 else -2]
        yield "image", (0, channel, everything, edge), lambda _: 0
    for channel in range(CHANNELS - 1):
        yield "image", (0, [channel, channel + 1]), lambda y, c=channel: y[0, [c + 1, c]]
    for unmasked in range(1, CHANNELS, 2):
        yield "masked", (0, unmasked), lambda _: 500
        yield "masked", (0, unmasked), lambda y, n=unmasked: y[0, n] + 0.1
    yield "probabilities", everything, lambda y: np.where(y < 0.01, 2 * y + 1e-4, y)
    for row in range(SIDE):
        yield "labels", (0, 0, row, row), lambda y, r=row: (y[0, 0, r, r] + 1) % CHANNELS
    yield "counts", (0, 1), lambda y: y[0, 1] + 18
    yield "counts", (0, 0), lambda y: y[0, 0] + 1


def test_the_library_is_right_before_any_fault_is_planted(bench):
    assert bench.reference.assess(bench.run(bench.patched([], []))).fault is None


def test_every_planted_fault_is_caught(bench):
    caught = {}
    for name, old, new in faults_of_weights(bench.weights):
        caught[name] = bench.reference.assess(bench.run(bench.patched(old, new))).fault
    for number, (name, place, value) in enumerate(faults_of_outputs()):
        runs = bench.run(bench.path)
        output = runs[number % len(runs)][list(OUTPUTS).index(name)]  # on one input only
        output[place] = value(output.copy())
        caught[f"{name} at {place}, fault {number}"] = bench.reference.assess(runs).fault
    assert len(caught) >= 120
    assert [name for name, fault in caught.items() if fault is None] == []
