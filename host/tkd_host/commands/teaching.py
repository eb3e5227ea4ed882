"""`tkd train`: from logs of any size to a teacher, or to a teacher's student."""

from __future__ import annotations

import hashlib
import math
import shutil
import time
from collections import Counter
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Callable, Iterator, List, Optional, Tuple

from tkd_core.costmodel.bundle import ModelInfo
from tkd_core.errors import InputError
from tkd_core.hardware.device import Device, Kind
from tkd_core.jobs.specs import Progress
from tkd_core.system import lock
from tkd_core.system.files import (
    PathLike,
    Paths,
    check_output_file,
    make_writable_folder,
    path_list,
    refuse_overwriting,
    write_file,
)
from tkd_host.data import pruning
from tkd_host.data.cache import featurize_logs, forget_mappings
from tkd_host.data.examples import Examples, cached_examples, count_programs
from tkd_host.data.logs import describe_paths, describe_skipped, find_logs, stream_records
from tkd_host.learning import architectures
from tkd_host.learning.checkpoint import Checkpoint
from tkd_host.learning.methods import multitask
from tkd_host.learning.model import CostModel
from tkd_host.learning.processes import ProcessGroup
from tkd_host.learning.storage import digest, read_model, to_bundle, to_safetensors
from tkd_host.learning.training import TrainingRun
from tkd_host.learning.transfer import from_scratch, from_teacher, new_model

_REPORT_SECONDS = 0.5


def train(
    paths: Paths,
    out: PathLike,
    *,
    arch: Optional[str] = None,
    features: Optional[str] = None,
    teacher: Optional[PathLike] = None,
    transfer: Optional[str] = None,
    prune: float = 0.0,
    cache: Optional[PathLike] = None,
    seed: int = 0,
    progress: Callable[[Progress], None] = lambda _: None,
) -> None:
    """Train a teacher on Ansor logs or, given one, distil its student. An `out` that ends in .onnx gets a bundle."""
    if teacher and (arch or features):
        option = "--arch" if arch else "--features"
        raise InputError(f"a student has its teacher's architecture; give {option} or --teacher, not both")
    arch, paths, out, processes = (
        arch or architectures.DEFAULT,
        path_list(paths),
        Path(out),
        ProcessGroup.from_environment(),
    )
    architectures.check_name(arch, features)
    pruning.check_share(prune)
    if transfer not in (None, "multitask") or (transfer and teacher):
        raise InputError(
            "`tkd train` takes only --transfer multitask, with no --teacher; use `tkd adapt` to move a teacher"
        )
    logs = find_logs(paths)
    refuse_overwriting(out, [teacher, *(log.file for log in logs)])
    given = read_model(teacher) if teacher else None
    if processes.rank:
        progress = lambda _: None  # noqa: E731
    progress(Progress("reading"))
    kind = kind_of(paths)
    start = given or new_model(architectures.teacher_architecture(arch, kind, features), kind, seed)
    start.info.require_kind(kind)
    check_output_file(out)

    with _work_folder(out, processes) as folder:
        everything, sources = read_examples(paths, start.info, Path(cache or folder), progress)
        examples = pruned(everything, prune, seed, progress)
        training = (from_teacher if given else from_scratch)(start, examples, seed)
        model = training.model
        checkpoint = checkpoint_of(training, [*sources, prune, transfer], folder, processes)
        if transfer:
            last = last_device(examples, paths)
            training = multitask.jointly(training, last)
            progress(Progress("training", notice=f"a head for each device; the model keeps that of {last.name}"))
        run(training, checkpoint, processes, progress)
        if processes.rank == 0:
            write_file(out, to_bundle(model) if out.suffix == ".onnx" else to_safetensors(model))


def read_examples(
    paths: List[PathLike], info: ModelInfo, cache: Path, progress: Callable[[Progress], None]
) -> Tuple[List[Examples], List[object]]:
    """Read logs through the cache. Also return the shards' names, which change whenever a log does."""
    shards = featurize_logs(find_logs(paths), info, cache, _Countdown("reading", progress))
    skipped: Counter[str] = sum((Counter(shard.summary.skipped) for shard in shards), Counter())
    examples = cached_examples(shards, info, skipped)
    if skipped:
        progress(Progress("reading", notice=f"skipped {describe_skipped(skipped)}"))
    if not examples:
        cause = "no task has two programs of different latency"
        raise InputError(f"{describe_paths(paths)}: {cause}; give logs of a longer run")
    return examples, [shard.path.name for shard in shards]


def last_device(examples: List[Examples], paths: List[PathLike]) -> Device:
    """Find the device that the user gave last, which `multitask` and `by_target` single out."""
    device, named = examples[-1].group.device, find_logs(paths)[-1].name
    if named not in (None, device.name):
        raise InputError(f"the last device, {named}, has no task to rank; give more of its logs, and give them last")
    return device


def pruned(examples: List[Examples], share: float, seed: int, progress: Callable[[Progress], None]) -> List[Examples]:
    """Apply `--prune`, and tell the user how many records are left."""
    left = pruning.prune(examples, share, seed)
    if share:
        progress(Progress("reading", notice=f"kept {count_programs(left):,} of {count_programs(examples):,} records"))
    return left


def kind_of(paths: List[PathLike]) -> Kind:
    """Say whether logs are a CPU's or a GPU's, by their first valid record. Logs with none are refused."""
    failures = False
    for record in stream_records(paths):
        if record.latency:
            return record.device.kind
        failures = failures or record.failed
    cause = "no valid measurement, only failures" if failures else "only costs of 0, which mark unmeasured programs"
    raise InputError(f"{describe_paths(paths)}: found {cause}; give logs of a tuning run")


@contextmanager
def _work_folder(out: Path, processes: ProcessGroup) -> Iterator[Path]:
    """The folder stays if the run is interrupted or fails, for the same command to go on from."""
    folder = out.with_name(f".{out.name}.training")
    make_writable_folder(folder)
    try:
        yield folder
    except InputError:
        if not any(folder.glob("*.safetensors")):
            shutil.rmtree(folder, ignore_errors=True)
        raise
    finally:
        forget_mappings()
    if processes.local_rank == 0:
        shutil.rmtree(folder, ignore_errors=True)


def checkpoint_of(training: TrainingRun, sources: List[object], folder: Path, processes: ProcessGroup) -> Checkpoint:
    """Name a run's checkpoint by all that it depends on, so that only the same command resumes from it."""
    teacher = training.teacher and digest(training.teacher)
    whole = digest(training.model), teacher, training.recipe, training.seed, processes.size, sources
    return Checkpoint(folder / f"{hashlib.sha256(repr(whole).encode()).hexdigest()[:16]}.safetensors", processes)


def run(
    training: TrainingRun, checkpoint: Checkpoint, processes: ProcessGroup, progress: Callable[[Progress], None]
) -> CostModel:
    """Train with a countdown, and share the machine's lock so that no agent times a kernel during a step."""
    if processes.size > 1 or processes.device.type != "cpu":
        progress(Progress("training", notice=f"training on {processes.size} x {processes.device.type}"))
    report = _Countdown("training", progress)
    with processes.assembled(), ExitStack() as held:

        def proceed(done: float) -> bool:
            report(done)
            # Between two steps, an agent on this machine may time. The other processes wait for this one.
            if processes.local_rank == 0:
                held.close()
                held.enter_context(lock.working())
            return True

        return training.run(proceed, checkpoint, processes)


class _Countdown:
    """This turns the share that is done into the time that is left."""

    def __init__(self, phase: str, progress: Callable[[Progress], None]) -> None:
        self._phase, self._progress = phase, progress
        self._began = self._done_then = 0.0
        self._shown = -math.inf

    def __call__(self, done: float) -> None:
        now = time.monotonic()
        if not self._began:
            self._began, self._done_then = now, done
            if done:
                self._progress(Progress(self._phase, notice=f"resuming from a checkpoint at {done:.0%}"))
        elif now > self._shown + _REPORT_SECONDS:
            left = (now - self._began) * (1 - done) / (done - self._done_then)
            self._progress(Progress(self._phase, seconds_left=left))
            self._shown = now
