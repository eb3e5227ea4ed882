"""From a model's bytes to its tasks. The slow results are kept in the job's folder, for a run that resumes."""

from __future__ import annotations

import hashlib
from contextlib import suppress
from pathlib import Path
from typing import List, Sequence

import msgspec

from tkd_agent.engines import Engine, Extraction, Task
from tkd_agent.network import Network, read_inputs
from tkd_agent.workers.worker import Worker
from tkd_agent.workers.workshop import Workshop, must
from tkd_core.device import Device
from tkd_core.errors import InputError
from tkd_core.files import write_file
from tkd_core.jobs import Shapes

GRAPH_SECONDS = 3600  # the limit on importing or compiling a whole network


def store_networks(names: Sequence[str], models: Sequence[bytes], shapes: Shapes, folder: Path) -> List[Network]:
    all_inputs = [read_inputs(name, model, shapes) for name, model in zip(names, models)]
    known = sorted({name for inputs in all_inputs for name in inputs})
    for name in shapes:
        if name not in known:
            raise InputError(f"--shape names {name!r}, which is not an input; the inputs are {', '.join(known)}")
    networks = []
    for name, model, inputs in zip(names, models, all_inputs):
        digest = hashlib.sha256(model)
        digest.update(msgspec.json.encode(inputs))
        path = folder.resolve() / f"{digest.hexdigest()[:16]}.onnx"
        write_file(path, model)
        networks.append(Network(name, str(path), inputs))
    return networks


def extract(builder: Worker, network: Network, device: Device) -> Extraction:
    kept = network.kept(device, "extraction.json")
    with suppress(OSError, msgspec.DecodeError):
        return msgspec.json.decode(kept.read_bytes(), type=Extraction)
    extraction = builder.call(Engine.extract, network, device, timeout=GRAPH_SECONDS)
    write_file(kept, msgspec.json.encode(extraction))
    return extraction


def distinct_tasks(workshop: Workshop, networks: Sequence[Network]) -> List[Task]:
    """Of every way."""

    def tasks_of(builder: Worker, network: Network) -> List[Task]:
        with must(f"extract the tasks of {network.name}"):
            return extract(builder, network, workshop.device).tasks

    return list({task.key: task for tasks in workshop.share_out(tasks_of, networks) for task in tasks}.values())


def compile_untuned(builder: Worker, network: Network, device: Device) -> Path:
    untuned = network.kept(device, "untuned.so")
    if not untuned.exists():
        draft = untuned.with_suffix(".draft.so")
        with must(f"compile {network.name}"):
            builder.call(Engine.compile, network, device, None, str(draft), timeout=GRAPH_SECONDS)
        draft.replace(untuned)
    return untuned
