"""ONNX Runtime's answers for a network on several inputs, with how noisy each of their elements is."""

from __future__ import annotations

import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Dict, Iterator, List, NamedTuple, Optional, Sequence

import numpy as np

from tkd_agent.frontend.inputs import Arrays, load_arrays, sample_inputs
from tkd_agent.frontend.network import Network
from tkd_agent.frontend.refusals import failed_run, too_new
from tkd_agent.verify import tolerance
from tkd_agent.verify.outputs import Decider, OutputRules
from tkd_agent.verify.tolerance import Expected, Finding, Precision, Tie
from tkd_core.errors import InputError, gist
from tkd_core.system.sessions import open_session, runtime_version

INPUTS = 3  # on which a library is checked

_VARIATION = 0.1  # the share by which the user's data is moved, to make further inputs
_PIXELS = 255
_ROUNDINGS = 1e-6  # the share by which a constant is nudged
_ARITHMETIC = "Add", "DequantizeLinear", "LayerNormalization", "QLinear", "QuantizeLinear"  # how their names begin


class Case(NamedTuple):
    """Some inputs, and ONNX Runtime's outputs for them."""

    inputs: Arrays
    outputs: List[np.ndarray]


class Reference(NamedTuple):
    """What any library of one network must give. The first inputs are the user's, if there are any."""

    names: Sequence[str]
    inputs: List[Arrays]
    expected: List[List[Expected]]  # for each of the inputs, every output

    @property
    def flat_outputs(self) -> List[str]:
        """These have one value everywhere and on every input, so that a library which agrees has proved little."""
        by_output = zip(*self.expected)
        return [name for name, some in zip(self.names, by_output) if _is_flat([each.values for each in some])]

    def assess(self, found: Sequence[Sequence[np.ndarray]]) -> Finding:
        """Judges a library by its outputs on each of the inputs."""
        findings = [tolerance.assess(self.names, ours, theirs) for ours, theirs in zip(found, self.expected)]
        errors = [finding.largest_error for finding in findings]
        largest = None if None in errors else max(filter(None, errors), default=0.0)
        return Finding(largest, next((finding.fault for finding in findings if finding.fault), None))


@contextmanager
def refusing(network: Network) -> Iterator[None]:
    """Turns ONNX Runtime's errors, which share no base class, into one for the user."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        if _is_too_new(network):
            raise too_new(network, runtime_version()) from None
        raise failed_run(network, gist(error).replace(network.path, network.name)) from None


def _is_too_new(network: Network) -> bool:
    """Tries the model's own opset and version of the format, on a graph that any release can run."""
    from onnx import TensorProto, helper

    model, (x, y) = network.graph(), (helper.make_tensor_value_info(name, TensorProto.FLOAT, [1]) for name in "xy")
    graph = helper.make_graph([helper.make_node("Identity", ["x"], ["y"])], "probe", [x], [y])
    opsets = [each for each in model.opset_import if each.domain in ("", "ai.onnx")] or [helper.make_opsetid("", 13)]
    try:
        open_session(helper.make_model(graph, opset_imports=opsets, ir_version=model.ir_version).SerializeToString(), 1)
    except Exception:
        return True
    return False


def run_cases(network: Network, session: Any, seed: int, count: int = INPUTS) -> List[Case]:
    """Finds up to `count` inputs that tell the most, and returns them with their outputs.

    A NaN proves nothing, and nor does an output of all zeros, so other kinds of input are tried after either.
    """
    cases: List[Case] = []
    for inputs in _candidates(network, seed):
        try:
            with refusing(network):
                cases.append(Case(inputs, session.run(None, inputs)))
        except InputError:
            if not cases:  # a later input is only TKD's own guess
                raise
        for name, output in zip(network.outputs, cases[0].outputs):
            if not isinstance(output, np.ndarray):
                raise InputError(f"{name!r} of {network.name} is no tensor; give --outputs the names of tensors")
        telling = [case for case in cases if _is_finite(case)]
        if len(telling) >= count and not any(map(_is_flat, zip(*(case.outputs for case in telling)))):
            break
    if all(output.size and not np.isfinite(output).any() for case in cases for output in case.outputs):
        raise InputError(
            f"{network.name} gives no finite output to check against; check its weights, or give data with --input"
        )
    is_given = network.samples is not None and len(load_arrays(network.samples)) == len(network.inputs)
    own, guessed = (cases[:1], cases[1:]) if is_given else ([], cases)
    guessed = [case for case in guessed if _is_finite(case)] or ([] if own else guessed)
    guessed.sort(key=lambda case: sum(output.size > 1 and _is_flat([output]) for output in case.outputs))
    return [*own, *guessed][:count]


def make_reference(network: Network, session: Any, seed: int) -> Reference:
    """`session` runs the network with ONNX Runtime's optimiser. The noise is how far other sound runs differ from it.

    Those are one run with no optimiser, and two with the inputs nudged each way by a few roundings. A quantised
    model with no floats among its inputs has its scales and biases nudged instead.
    """
    rules, cases = OutputRules(network.graph().graph), run_cases(network, session, seed)
    precision = _precision(network, rules)
    deciders = {name: decider for name in network.outputs if (decider := rules.decider(name))}
    plain = _run_as_written(network, cases, [name for each in deciders.values() for name in each.operands])
    rng, variants = np.random.default_rng(seed), []
    for case, as_written in zip(cases, plain):
        runs = [[as_written[name] for name in network.outputs]] if as_written else []
        for nudged in _nudged(case.inputs, precision.nudge, rng):
            with suppress(Exception):  # a float may hold a size, which a nudge makes wrong
                runs.append(session.run(None, nudged))
        variants.append(runs)
    if rules.is_quantised and not any(x.dtype.kind == "f" for x in cases[0].inputs.values()):
        for _ in range(2):
            for runs, found in zip(variants, _run_as_written(network, cases, [], rng)):
                runs += [[found[name] for name in network.outputs]] if found else []

    by_output = []
    for position, name in enumerate(network.outputs):
        samples = [case.outputs[position] for case in cases]
        noises = [
            tolerance.noise_between(each, [run[position] for run in runs]) for each, runs in zip(samples, variants)
        ]
        allowances = _allowances(name, samples, noises, rules, precision, network.tolerance)
        ties = [_tie(deciders.get(name), values, rules, precision) for values in plain]
        least = precision.mean_share * tolerance.typical_size(samples, precision.typical)
        is_bounded = network.tolerance is None and (samples[0].dtype.kind == "f" or rules.step(name))
        mean = (
            tolerance.mean_allowance(noises, max(least, rules.step(name) * (1 + tolerance.SINGLE.share)))
            if is_bounded
            else np.inf
        )
        by_output.append([Expected(*each, mean) for each in zip(samples, allowances, ties)])
    return Reference(network.outputs, [case.inputs for case in cases], [list(each) for each in zip(*by_output)])


def _precision(network: Network, rules: OutputRules) -> Precision:
    if network.dtype:
        return tolerance.CONVERTED if network.is_half else tolerance.BFLOAT16
    if rules.has_half_precision:
        return tolerance.HALF
    return tolerance.QUANTISED if rules.is_quantised else tolerance.SINGLE


def _allowances(
    name: str,
    samples: List[np.ndarray],
    noises: List[np.ndarray],
    rules: OutputRules,
    precision: Precision,
    given: Optional[float],
) -> List[np.ndarray]:
    """Returns the allowances of one output on each input. A tolerance that the user has `given` replaces the noise."""
    typical = tolerance.typical_size(samples, precision.typical)
    step = rules.step(name) * (1 + tolerance.SINGLE.share)  # neighbours are a step apart only before they are rounded
    if given is not None:
        return [np.asarray(np.fmax(tolerance.relative_allowance(each, typical, given), step)) for each in samples]
    if samples[0].dtype.kind != "f" and not step:  # exact, unless the reference's own runs disagree
        return noises
    allowance, floor = tolerance.relative_allowance, tolerance.noise_floor(samples, noises, typical, precision.pooled)
    if precision == tolerance.SINGLE and rules.is_softmax(name):
        allowance, floor = tolerance.softmax_allowance, 0.0
    least = [np.fmax(allowance(each, typical, precision.share), step) for each in samples]
    return [np.asarray(np.fmax(own, precision.margin * np.fmax(noise, floor))) for own, noise in zip(least, noises)]


def _tie(decider: Optional[Decider], values: Arrays, rules: OutputRules, precision: Precision) -> Optional[Tie]:
    operands = [values[name] for name in decider.operands] if decider and values else []
    if not decider or not operands or operands[0].dtype.kind != "f":
        return None
    typical = tolerance.typical_size(operands[:1], precision.typical)
    slack = tolerance.relative_allowance(operands[0], typical, precision.share)
    steps = precision.margin * rules.step(decider.operands[0])  # each of two scores may be a step off
    return Tie(operands, decider.axis, np.asarray(np.fmax(slack, steps)))


def _run_as_written(
    network: Network, cases: List[Case], inner: List[str], rng: Optional[np.random.Generator] = None
) -> List[Arrays]:
    """Returns the outputs and some `inner` tensors by name, or nothing for a model that needs the optimiser.

    With `rng`, the model's constants are nudged.
    """
    import onnx

    model, names = network.graph(), list(dict.fromkeys([*network.outputs, *inner]))
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names if name not in network.outputs)
    if rng:
        _nudge_constants(model.graph, rng)
    # It must lie beside its weights.
    with tempfile.NamedTemporaryFile(suffix=".onnx", dir=Path(network.path).parent) as file:
        onnx.save(model, file.name)
        with suppress(Exception):
            session = open_session(file.name, 1, optimised=False)
            return [dict(zip(names, session.run(names, case.inputs))) for case in cases]
    return [{} for _ in cases]


def _nudge_constants(graph: Any, rng: np.random.Generator) -> None:
    """Moves the small constants of the arithmetic by float32's roundings. Any other may hold a size."""
    from onnx import TensorProto, numpy_helper

    read = {name for node in graph.node if node.op_type.startswith(_ARITHMETIC) for name in node.input}
    for weight in graph.initializer:
        if weight.name in read and weight.data_type == TensorProto.FLOAT and not weight.external_data:
            nudged, _ = _nudged({"": numpy_helper.to_array(weight)}, _ROUNDINGS, rng)
            weight.CopyFrom(numpy_helper.from_array(nudged[""], weight.name))


def _candidates(network: Network, seed: int) -> Iterator[Arrays]:
    """Yields normal noise, then fractions, which suit a logarithm or a root, then more of both, and then pixels."""
    given, rng = load_arrays(network.samples) if network.samples else {}, np.random.default_rng(seed)
    kinds = [_signed, _fractions, _signed, _fractions, _fractions, _pixels, _pixels, _pixels]
    for number, kind in enumerate(kinds):
        drawn = sample_inputs(network.inputs, seed + number)
        inputs = {name: np.asarray(kind(x), x.dtype) if x.dtype.kind == "f" else x for name, x in drawn.items()}
        if number % 2:  # bytes are mostly pixels, but the first input must suit indices too
            bytes_ = {name: x for name, x in inputs.items() if x.dtype in (np.int8, np.uint8)}
            inputs.update({name: rng.integers(_PIXELS + 1, size=x.shape).astype(x.dtype) for name, x in bytes_.items()})
        yield {**inputs, **(_nudged(given, _VARIATION, rng)[0] if number else given)}


def _signed(noise: np.ndarray) -> np.ndarray:
    return noise


def _fractions(noise: np.ndarray) -> np.ndarray:
    return np.abs(np.tanh(noise))


def _pixels(noise: np.ndarray) -> np.ndarray:
    return _PIXELS * _fractions(noise)


def _nudged(inputs: Arrays, share: float, rng: np.random.Generator) -> List[Arrays]:
    """Returns the inputs twice, with each float moved by up to that share: one way, and then the other."""
    moves: Dict[str, np.ndarray] = {
        name: share * rng.uniform(-1, 1, x.shape) for name, x in inputs.items() if x.dtype.kind == "f"
    }
    moved = [
        {name: np.asarray(inputs[name] * (1 + sign * move), inputs[name].dtype) for name, move in moves.items()}
        for sign in (1, -1)
    ]
    return [{**inputs, **each} for each in moved]


def _is_finite(case: Case) -> bool:
    return all(np.isfinite(output).all() for output in case.outputs)


def _is_flat(samples: Sequence[np.ndarray]) -> bool:
    values = np.concatenate([np.ravel(sample) for sample in samples])
    values = values[np.isfinite(values)]
    return bool((values == values[:1]).all())
