"""The simplified model as a file, for a board whose ONNX Runtime is too old to load the model as it was exported."""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Any, Mapping, Optional, Sequence

import onnx

from tkd_agent.frontend.network import ADDED, Network
from tkd_agent.frontend.refusals import refusal
from tkd_agent.frontend.simplify.simplifier import simplify
from tkd_agent.frontend.simplify.standard import is_in_dialect
from tkd_agent.frontend.simplify.values import OPSET
from tkd_agent.jobs.preparing import store_to_tune, write_given
from tkd_agent.verify.compare import reference_of, try_reference, weak_check
from tkd_core.errors import TkdError, gist
from tkd_core.jobs.graphs import Fixed
from tkd_core.jobs.networks import tuning_files, weight_files
from tkd_core.jobs.specs import Shapes, tuning_job
from tkd_core.system.files import PathLike, check_output_file, refuse_overwriting, write_file
from tkd_core.system.sessions import open_session


def write_simplified_model(
    path: PathLike,
    out: Path,
    *,
    shapes: Shapes,
    inputs: Mapping[str, PathLike],
    outputs: Sequence[str],
    fix: Fixed,
    tolerance: Optional[float],
    seed: int,
) -> Optional[str]:
    """Writes the file once it has passed a library's check against the model. Returns the notice of a weak check."""
    job = tuning_job(path, minutes=None, trials=0, shapes=shapes, inputs=inputs, tolerance=tolerance)
    with tempfile.TemporaryDirectory() as folder:
        contents = tuning_files(path, inputs, outputs, fix)
        arrays = [each for each in (*inputs.values(), *fix.values()) if not isinstance(each, (int, float))]
        refuse_overwriting(out, [path, *weight_files(path), *arrays])
        check_output_file(out)
        network = store_to_tune(job, write_given(contents, Path(folder)), Path(folder))
        weak_outputs = try_reference(network, seed)
        model = simplify(network, loops=True)
        if later := [node for node in model.graph.node if not node.domain and not is_in_dialect(node.op_type)]:
            raise refusal(network, later, f"has no form at opset {OPSET}")
        _adopt_names(model.graph)
        onnx.load_external_data_for_model(model, folder)
        content = model.SerializeToString()
        _check(network, content, seed)
    write_file(out, content)
    return weak_check(weak_outputs, bool(inputs)) if weak_outputs else None


def _adopt_names(graph: Any) -> None:
    """The board simplifies the file again, and would give its own new tensors the same names."""

    def adopted(name: str) -> str:
        return name.replace(ADDED, " #simplified")

    for weight in graph.initializer:
        weight.name = adopted(weight.name)
    for node in graph.node:
        node.input[:], node.output[:] = list(map(adopted, node.input)), list(map(adopted, node.output))


def _check(network: Network, content: bytes, seed: int) -> None:
    reference = reference_of(network, seed)
    try:
        session = open_session(content, 1)
        fault = reference.assess([session.run(None, inputs) for inputs in reference.inputs]).fault
    except Exception as error:  # ONNX Runtime's errors share no base class
        fault = gist(error)
    if fault:
        raise TkdError(f"{network.name} fails the check once it is simplified ({fault}); --outputs finds the layer")
