"""From a model's bytes to its tasks. The slow results are kept in the job's folder, for a run that resumes."""

from __future__ import annotations

import hashlib
import time
from pathlib import Path
from typing import Dict, List, Sequence, Tuple

import msgspec

from tkd_agent.engines import Engine, Task
from tkd_agent.network import Network, read_inputs
from tkd_agent.workers.worker import Worker
from tkd_agent.workers.workshop import Workshop, must
from tkd_core.device import Device
from tkd_core.errors import InputError
from tkd_core.files import write_file
from tkd_core.jobs import Shapes

GRAPH_SECONDS = 3600  # the limit on importing or compiling a whole network


class Extraction(msgspec.Struct, frozen=True):
    tasks: List[Task]
    seconds: float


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


def kept_path(network: Network, device: Device, suffix: str) -> Path:
    return Path(f"{network.path}.{hashlib.sha256(device.target.encode()).hexdigest()[:8]}.{suffix}")


def extract(builder: Worker, network: Network, device: Device) -> Extraction:
    kept = kept_path(network, device, "tasks.json")
    if not kept.exists():
        start = time.monotonic()
        with must(f"extract the tasks of {network.name}"):
            tasks = builder.call(Engine.extract_tasks, network, device, timeout=GRAPH_SECONDS)
        write_file(kept, msgspec.json.encode(Extraction(tasks, time.monotonic() - start)))
    return msgspec.json.decode(kept.read_bytes(), type=Extraction)


def distinct_tasks(workshop: Workshop, networks: Sequence[Network]) -> List[Task]:
    found = workshop.share_out(lambda builder, network: extract(builder, network, workshop.device), networks)
    tasks: Dict[str, Task] = {task.key: task for extraction in found for task in extraction.tasks}
    return list(tasks.values())


def prepare_for_tuning(workshop: Workshop, network: Network) -> Tuple[Extraction, Path]:
    """The tasks, and the untuned library, which is compiled meanwhile."""
    device, untuned = workshop.device, kept_path(network, workshop.device, "untuned.so")

    def compile_untuned(builder: Worker) -> None:
        if not untuned.exists():
            draft = untuned.with_suffix(".draft.so")
            with must(f"compile {network.name}"):
                builder.call(Engine.compile, network, device, None, str(draft), timeout=GRAPH_SECONDS)
            draft.replace(untuned)

    extractions: List[Extraction] = []
    steps = [lambda builder: extractions.append(extract(builder, network, device)), compile_untuned]
    workshop.share_out(lambda builder, step: step(builder), steps)
    return extractions[0], untuned
