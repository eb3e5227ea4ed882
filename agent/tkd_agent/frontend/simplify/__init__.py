"""The simplifier, from ONNX to ONNX. Whatever was exported, both engines get one dialect that they read well.

That is a flat graph of plain operators at opset 16, in which all that the input shapes settle is a constant.
"""

from __future__ import annotations

import tempfile
from contextlib import contextmanager
from pathlib import Path
from typing import Iterator

from tkd_agent.frontend.network import Network
from tkd_agent.frontend.progress import announce
from tkd_agent.frontend.weights import move_out
from tkd_core.hardware.device import Device, has_dot_product
from tkd_core.system.files import write_file


def has_integer_kernels(network: Network, device: Device) -> bool:
    """Says whether the network's quantised layers, if it has any, run in integers when it is tuned."""
    return not network.is_half and (device.kind == "cpu" or has_dot_product(device))


@contextmanager
def simplified(network: Network, device: Device, marks: bool = False) -> Iterator[Network]:
    """Yields a network that computes the same. Its files last as long as the context, and maps of them longer.

    It raises InputError for what cannot be compiled, and names the node. A network with `marks` must be rewritten
    before an engine can read it.
    """
    from tkd_agent.frontend.simplify.simplifier import simplify  # with onnx, which an idle agent does without

    announce("simplifying the model")
    loops = device.kind == "cpu" and not network.is_half
    model = simplify(network, loops, marks and has_integer_kernels(network, device))
    folder = Path(network.path).parent  # where its large weights are
    with tempfile.NamedTemporaryFile(suffix=".weights", dir=folder) as weights:
        path = Path(weights.name).with_suffix(".onnx")
        move_out(model, Path(weights.name))
        write_file(path, model.SerializeToString())
        try:
            yield network.rewritten_at(path)
        finally:
            path.unlink()
