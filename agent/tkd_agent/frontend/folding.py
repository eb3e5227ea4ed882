"""A network with its shapes fixed or with its large weights folded too, by ONNX Runtime."""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Any

from tkd_agent.frontend.network import Network
from tkd_agent.frontend.weights import LARGE_BYTES
from tkd_core.system.sessions import write_simplified


def sized(network: Network) -> Any:
    """Returns the network's model, in which each input declares its settled shape."""
    import onnx

    model = network.graph()
    for value in model.graph.input:
        dtype, shape = value.type.tensor_type.elem_type, network.inputs[value.name][1]
        value.type.CopyFrom(onnx.helper.make_tensor_type_proto(dtype, shape))
    del model.graph.value_info[:]
    return model


def folded(network: Network, path: Path) -> Any:
    """Returns the model with its constants folded, and its batch normalisations in the weights before them.

    Its large weights are in a file beside `path`. It raises whatever ONNX Runtime does.
    """
    import onnx

    with tempfile.NamedTemporaryFile(suffix=".onnx", dir=Path(network.path).parent) as given:  # beside its weights
        onnx.save(sized(network), given.name)
        write_simplified(given.name, str(path), LARGE_BYTES)
    return onnx.load(str(path), load_external_data=False)
