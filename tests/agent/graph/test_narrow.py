"""Quantised networks, as ONNX Runtime writes them, and bfloat16: from ONNX to a library with narrow kernels."""

import threading
from pathlib import Path

import numpy as np
import pytest
from onnx import helper, numpy_helper

from assembling import Compiled, with_outputs
from quantised import OPERATORS, SIGNED, UNSIGNED, classifier, convolution, detector, dynamic, perceptron, static
from samples import onnx_model
from tkd_agent.engines.protocol import Decision
from tkd_agent.frontend.inputs import sample_inputs
from tkd_agent.jobs.preparing import compile_untuned
from tkd_agent.measure.in_network import described_kernels
from tkd_agent.measure.pool import WorkerPool
from tkd_agent.runtime.binding import Library
from tkd_agent.runtime.processor import missing_instructions
from tkd_core.hardware.device import has_bfloat16
from tkd_core.system.sessions import open_session

pytestmark = pytest.mark.engine

FORMS = {
    "unsigned": (lambda: static(classifier()), 5),
    "signed, one scale": (lambda: static(classifier(), activations=SIGNED, per_channel=False), 5),
    "operators, weights with zero points": (lambda: static(classifier(), OPERATORS, weights=UNSIGNED), 5),
    "branches": (lambda: static(detector()), 3),
    "branches as operators": (lambda: static(detector(), OPERATORS), 3),
    "float weights with their quantisers": (lambda: static(perceptron(), AddQDQPairToWeight=True), 2),
    "dynamic": (lambda: dynamic(perceptron(), per_channel=True), 2),
    "dynamic convolution": (lambda: dynamic(convolution(), UNSIGNED), 1),
}


def names_in(library):
    return [kernel.name for kernel in described_kernels(library)]


def difference(compiled, library):
    """Returns the mean difference from ONNX Runtime's unoptimised run, as a share of the output's spread."""
    inputs = sample_inputs(compiled.network.inputs, 1)
    (expected,) = open_session(compiled.network.path, 1, optimised=False).run(None, inputs)
    return np.abs(Library(Path(library))(inputs)[0] - expected).mean() / expected.std()


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gets_integer_products_and_matches(workers, form):
    make, products = FORMS[form]
    compiled = Compiled(workers, make())
    library = compiled.library()
    assert compiled.is_correct(library)
    assert difference(compiled, library) < (1e-2 if "branches" in form else 1e-3)  # whose averages end in a half
    assert sum(name in ("conv2d_int8", "matmul_int8") for name in names_in(library)) >= products
    assert not {"nn_conv2d", "conv2d", "matmul", "nn_dense"} & set(names_in(library))


def test_the_engines_own_programs_the_fixed_schedules_and_the_untuned_library_match(workers):
    compiled = Compiled(workers, static(classifier(), OPERATORS))
    fixed = str(compiled.compiler.compile(Decision({}, {})).path)
    untuned = workers.build(lambda one: compile_untuned(one, compiled.network, compiled.device, compiled.artifacts))
    assert compiled.is_correct(compiled.library(pick=0), fixed, str(untuned))


@pytest.mark.parametrize(("processor", "needs"), [("x86-64-v2", "sse4.2"), ("haswell", "avx2")])
def test_the_forms_with_no_dot_product_cannot_saturate(tmp_path, processor, needs):
    """The largest weights, with large inputs, would overflow a sum of 16 bits."""
    if missing_instructions([needs]):
        pytest.skip(f"this processor has no {needs}")
    with WorkerPool(tmp_path, f"llvm -mcpu={processor}", 1, threading.Event()) as older:
        compiled = Compiled(older, static(convolution(np.sign)))
        assert difference(compiled, compiled.library()) < 1e-3


def test_bfloat16_products_match_float32_closely(workers):
    if not has_bfloat16(workers.device):
        pytest.skip("this processor has no bfloat16")
    for model, products in ((classifier(), 5), (perceptron(), 2)):
        compiled = Compiled(workers, model, "bfloat16")
        library = compiled.library()
        assert compiled.is_correct(library)
        assert 1e-5 < difference(compiled, library) < 2e-2
        assert sum(name in ("conv2d_bfloat16", "matmul_bfloat16") for name in names_in(library)) == products


def rounding(given, name, scale, zero):
    numbers = {f"{name} scale": np.float32(scale), f"{name} zero": np.uint8(zero)}
    return [
        *(helper.make_node("Constant", [], [key], value=numpy_helper.from_array(v)) for key, v in numbers.items()),
        helper.make_node("QuantizeLinear", [given, *numbers], [f"{name} levels"]),
        helper.make_node("DequantizeLinear", [f"{name} levels", *numbers], [name]),
    ]


def test_a_half_goes_to_the_even_step_and_an_infinity_to_its_own_end(workers):
    nodes = [
        *rounding("x", "a", 2, 3),
        helper.make_node("MaxPool", ["a"], ["b"], kernel_shape=[1, 1]),
        helper.make_node("Div", ["b", "divisor"], ["c"]),
        *rounding("c", "d", 1, 128),
        helper.make_node("Identity", ["d"], ["y"]),
    ]
    shape = 1, 16, 1, 1
    library = Library(Path(Compiled(workers, onnx_model(nodes, {"x": shape, "divisor": shape})).library()))
    x, divisor = np.float32([*range(8), 2, -2, 1e30, -1e30, *[0] * 4]), np.float32([1] * 8 + [0, 0, 4, 4] + [1] * 4)
    (y,) = library({"x": x.reshape(shape), "divisor": divisor.reshape(shape)})
    assert y.ravel()[:12].tolist() == [0, 0, 2, 4, 4, 4, 6, 8, 127, -128, 126, -2]


def test_bfloat16_rounds_an_input_only_for_its_products(workers):
    if not has_bfloat16(workers.device):
        pytest.skip("this processor has no bfloat16")
    nodes = [helper.make_node("MatMul", ["x", "weights"], ["a"]), helper.make_node("Floor", ["x"], ["y"])]
    model = with_outputs(onnx_model(nodes, {"x": (4, 16)}, {"weights": (16, 16)}), "a")
    library = Library(Path(Compiled(workers, model, "bfloat16").library()))
    assert (library({"x": np.full((4, 16), 519.7, "f4")})[0] == 519).all()
