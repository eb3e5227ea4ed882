"""From a model's bytes to its tasks. The slow results are kept in the job's folder, for a run that resumes."""

from __future__ import annotations

import hashlib
from contextlib import suppress
from pathlib import Path
from typing import Callable, List, Optional, Sequence

import msgspec
from msgspec.structs import replace

from tkd_agent.engines.protocol import Extraction, Task
from tkd_agent.frontend.inputs import fit, require_inputs, save_arrays
from tkd_agent.frontend.network import Model, Network
from tkd_agent.frontend.refusals import refuse_branches_on_settings
from tkd_agent.frontend.shapes import check_names, is_open, settle
from tkd_agent.frontend.simplify import has_integer_kernels
from tkd_agent.graph.artifacts import Artifacts
from tkd_agent.graph.assembly import build_untuned
from tkd_agent.graph.plan import Plan
from tkd_agent.graph.planner import make_plan
from tkd_agent.hardware.memory import require_room
from tkd_agent.measure.pool import WorkerPool, must
from tkd_agent.measure.worker import Builder
from tkd_agent.verify.isolate import Broken
from tkd_agent.verify.outputs import OutputRules
from tkd_core.errors import InputError
from tkd_core.hardware.device import Device, has_bfloat16, has_half_vectors
from tkd_core.jobs.graphs import parse_array
from tkd_core.jobs.specs import Shapes, TuneJob
from tkd_core.system.files import write_file

OnStep = Callable[[str], None]

GRAPH_SECONDS = 3600  # the limit on importing or compiling a whole network


def store_networks(names: Sequence[str], contents: Sequence[bytes], shapes: Shapes, folder: Path) -> List[Network]:
    """Checks some models, settles their shapes, and writes each to `folder` under a name that its content gives."""
    models = list(map(Model, names, contents))
    check_names(shapes, [model.declared for model in models])
    return [_store(model, shapes, folder) for model in models]


def read_models(names: Sequence[str], files: Sequence[Path]) -> List[bytes]:
    """Reads the models, unless one of them is too large to tune in the agent's memory."""
    for name, file in zip(names, files):
        require_room(name, file.stat().st_size)
    return [file.read_bytes() for file in files]


def write_given(contents: List[bytes], folder: Path) -> List[Path]:
    """Writes a job's files. It empties `contents`, so that the job does not run with the model in memory."""
    paths = [folder / f"given-{number}" for number in range(len(contents))]
    for path in paths:
        write_file(path, contents.pop(0))
    return paths


def store_to_tune(job: TuneJob, files: Sequence[Path], folder: Path) -> Network:
    """Stores a tuning job's model, which is the first file, and its sample inputs. An input's data gives its shape."""
    model = Model(job.names[0], *read_models(job.names, files[:1]))
    samples = {name: parse_array(name, file.read_bytes()) for name, file in zip(job.samples, files[1:])}
    check_names(job.shapes, [model.declared])
    require_inputs(samples, model.declared)
    network = _store(model, {**{name: array.shape for name, array in samples.items()}, **job.shapes}, folder)
    refuse_branches_on_settings(network)
    path = f"{network.path}.samples.npz" if samples else None
    if path:
        save_arrays(Path(path), fit(samples, network.inputs))
    return replace(network, dtype=job.dtype, samples=path, library=job.name, tolerance=job.tolerance)


def _store(model: Model, shapes: Shapes, folder: Path) -> Network:
    inputs = model.inputs(settle(model.declared, shapes))
    digest = hashlib.sha256(model.digest + msgspec.json.encode(inputs))
    path = folder.resolve() / f"{digest.hexdigest()[:16]}.onnx"
    sized = tuple(name for name in inputs if is_open(model.declared[name]))
    return Network(model.name, str(path), inputs, model.outputs, sized=sized, weight_bytes=model.write(path))


def require_precision(workers: WorkerPool, network: Network, tell: Callable[[str], None]) -> None:
    """Refuses a type that the device lacks. A processor can emulate half precision, and gets a warning."""
    dtype = network.dtype
    if not has_integer_kernels(network, workers.device) and OutputRules(network.graph().graph).is_quantised:
        cause, remedy = ("--dtype", "leave that out") if dtype else (workers.device.name, "tune its float original")
        tell(f"{network.name} is quantised, but with {cause} it runs in floats, and slowly; {remedy}")
    if dtype == "bfloat16" and not has_bfloat16(workers.device):
        raise InputError(f"{workers.device.name} has no bfloat16 dot product that TKD uses; leave out --dtype")
    if dtype and workers.gpu and not workers.gpu.has_half:
        raise InputError(f"{workers.gpu.name} has no half precision; leave out --dtype")
    if emulates_half(dtype, workers.device):
        tell(
            f"{workers.device.name} has no half-precision arithmetic that TKD uses, so the library will be several "
            "times slower than in float32, however long it is tuned; leave out --dtype"
        )


def emulates_half(dtype: Optional[str], device: Device) -> bool:
    """Says whether each half-precision operation would be converted to float32 and back."""
    return dtype == "float16" and device.kind == "cpu" and not has_half_vectors(device)


def extract(
    builder: Builder, network: Network, device: Device, artifacts: Artifacts, on_step: OnStep = lambda _: None
) -> Extraction:
    """Has the builder plan the network into `artifacts`, unless an earlier run has."""
    with suppress(OSError, msgspec.DecodeError):
        return msgspec.json.decode(artifacts.plan.read_bytes(), type=Plan).extraction()
    return builder.call(make_plan, network, device, artifacts, timeout=GRAPH_SECONDS, on_step=on_step)


def distinct_tasks(workers: WorkerPool, networks: Sequence[Network]) -> List[Task]:
    """Returns the tasks of every algorithm of every layer, each once."""

    def tasks_of(builder: Builder, network: Network) -> List[Task]:
        with must(f"extract the tasks of {network.name}"):
            return extract(builder, network, workers.device, Artifacts.beside(network, workers.device)).tasks

    return list({task.key: task for tasks in workers.share_out(tasks_of, networks) for task in tasks}.values())


def compile_untuned(
    builder: Builder, network: Network, device: Device, artifacts: Artifacts, on_step: OnStep = lambda _: None
) -> Path:
    """Has the builder compile the untuned library, unless an earlier run has, and returns its path."""
    untuned = artifacts.path(f"untuned.{network.library}.so")
    if not untuned.exists():
        draft = untuned.with_suffix(".draft.so")
        with must(f"compile {network.name}", Broken):
            builder.call(build_untuned, network, device, str(draft), timeout=GRAPH_SECONDS, on_step=on_step)
        draft.replace(untuned)
    return untuned
