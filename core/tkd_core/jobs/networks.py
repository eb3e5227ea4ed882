"""A user's ONNX model and sample inputs, as the files that a job carries."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any, Iterator, List, Mapping, Optional, Sequence, Set

from tkd_core.errors import InputError
from tkd_core.jobs.graphs import Fixed, end_at, fix_inputs
from tkd_core.system.files import PathLike, read_file, unreadable
from tkd_core.system.limits import NETWORK_BYTES


def tuning_files(
    network: PathLike,
    inputs: Optional[Mapping[str, PathLike]],
    outputs: Sequence[str] = (),
    fix: Optional[Fixed] = None,
) -> List[bytes]:
    """Reads a job's files, in the order of a TuneJob's `names` and `samples`.

    The model is edited here, so that any host and any agent can take the job, and all check what the user asked for.
    """
    content = read_network(network)
    if outputs or fix:
        model = parse_network(content, str(network))
        fix_inputs(model, str(network), fix or {})
        if outputs:
            end_at(model, str(network), [outputs] if isinstance(outputs, str) else outputs)
        content = model.SerializeToString()
    return [content, *(read_file(path, NETWORK_BYTES) for path in (inputs or {}).values())]


def read_network(path: PathLike) -> bytes:
    """Reads a model with its external weights inside, so that neither host nor board opens a path that it names."""
    content = read_file(path, NETWORK_BYTES)
    if b"location" not in content:  # the key of an external tensor's file
        return content
    model = parse_network(content, str(path))
    external, room = list(external_tensors(model)), NETWORK_BYTES - len(content)
    for tensor in external:
        tensor.raw_data = weights = _read_weights(Path(path), {e.key: e.value for e in tensor.external_data}, room)
        room -= len(weights)
        tensor.ClearField("external_data")
        tensor.ClearField("data_location")
    return model.SerializeToString() if external else content


def weight_files(path: PathLike) -> Set[Path]:
    """Returns the files in which a model keeps its external weights."""
    tensors = external_tensors(parse_network(read_file(path, NETWORK_BYTES), str(path)))
    return {Path(path).parent / e.value for tensor in tensors for e in tensor.external_data if e.key == "location"}


def parse_network(content: bytes, name: str) -> Any:
    """Parses an ONNX file's content, or refuses it by `name`."""
    import onnx
    from google.protobuf.message import DecodeError

    try:
        model = onnx.load_model_from_string(content)
    except DecodeError:
        model = onnx.ModelProto()
    if content.startswith(b"version https://git-lfs"):
        raise InputError(f"{name} is a Git LFS pointer, not the model; run `git lfs pull`")
    if not model.graph.output:
        raise InputError(f"{name} is not an ONNX model; export the network to ONNX and give that file")
    return model


def external_tensors(message: Any) -> Iterator[Any]:
    """Yields them wherever they are: among the initializers, in a Constant, in a branch or in a function."""
    if message.DESCRIPTOR.name == "TensorProto":
        if message.data_location == message.EXTERNAL:
            yield message
        return
    for field, value in message.ListFields():
        if field.message_type:
            for part in [value] if hasattr(value, "ListFields") else value:
                yield from external_tensors(part)


def _read_weights(model: Path, where: Mapping[str, Any], room: int) -> bytes:
    location, offset, length = (where.get(key, "") for key in ("location", "offset", "length"))
    if not isinstance(location, str) or "\0" in location or not _is_size(offset) or not _is_size(length):
        raise InputError(f"{model} does not say where its weights are; export it again")
    path = model.parent / location
    # A model hub's cache links the model and its weights into one other folder.
    folders = Path(os.path.realpath(model.parent)), Path(os.path.realpath(model)).parent
    if not set(folders) & set(Path(os.path.realpath(path)).parents):
        raise InputError(
            f"{model} keeps weights in {location!r}, outside its folder; save it with its weights beside it"
        )
    if not os.path.isfile(path):
        raise InputError(f"{model} keeps weights in {location!r}, which is missing; copy that file to its folder")
    try:
        with path.open("rb") as file:
            left = os.fstat(file.fileno()).st_size - int(offset or 0)
            size = int(length) if length else left
            if not 0 <= size <= left:
                raise InputError(f"{path} is shorter than {model} says; copy it again")
            if size > room:
                raise InputError(f"{model} and its weights are over the limit of 2 GB; tune it in parts")
            file.seek(int(offset or 0))
            return file.read(size)
    except OSError as error:
        raise unreadable(path, error) from None


def _is_size(text: Any) -> bool:
    return not text or (text.isascii() and text.isdigit() and len(text) < 19)
