"""What a user asks of an agent, and what comes back."""

from __future__ import annotations

import math
import os
from typing import Dict, Iterable, Optional, Tuple, Type, TypeVar, Union

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from tkd_core.costmodel.comparison import StudentComparison
from tkd_core.errors import InputError
from tkd_core.jobs.native import DEFAULT_NAME, check_name
from tkd_core.system.files import PathLike

RESULT_VERSION = 1
DEFAULT_MINUTES = 5.0
TRANSFERS = ("distill", "finetune", "scratch", "continual", "moses", "multitask")
# The names that `--without` takes, each with its field of Techniques.
TECHNIQUES = {
    "library": "warm_start",
    "shipped-library": "shipped_schedules",
    "descent": "descent",
    "correction": "correction",
    "budget": "budget",
    "pruning": "pruning",
    "careful-timing": "careful_timing",
    "graph": "algorithms",
    "updates": "updates",
}

Shapes = Dict[str, Tuple[int, ...]]  # by an input's name, a dimension's, or "" for every input that needs one


class Techniques(Struct, frozen=True, kw_only=True):
    """The techniques that a search uses. Each can be switched off, so that a benchmark can show its share."""

    warm_start: bool = True  # tasks start from the schedules of similar ones
    shipped_schedules: bool = True  # those include the package's own
    descent: bool = True  # the student walks over neighbouring tilings
    correction: bool = True  # a task's measurements correct the student, and its doubts count in the choice of trials
    budget: bool = True  # trials go where they can save the most
    pruning: bool = True  # near-duplicates and long unrollings are not built
    careful_timing: bool = True  # weights are cold, and programs take turns with a reference kernel
    algorithms: bool = True  # a layer may be computed in another form, such as Winograd's
    updates: bool = True  # the host sends new students


class Job(Struct, frozen=True, kw_only=True, tag_field="kind"):
    """What every job says. It is checked as it is made, so a bad option is refused before any work."""

    names: Tuple[str, ...]  # of the ONNX models, for messages
    shapes: Shapes = {}
    target: str = "cpu"
    threads: Optional[int] = None  # None: every core that the agent may use
    seconds: Optional[float] = None  # what is left of the time budget
    seed: int = 0

    def __post_init__(self) -> None:
        if self.threads is not None and self.threads < 1:
            raise InputError(f"--threads is {self.threads}; give 1 or more")
        for name, shape in self.shapes.items():
            if min(shape, default=1) < 1:
                raise InputError(f"the shape of {name!r} is {shape}; give sizes of 1 or more")
        if self.seconds is not None and self.seconds < 0:
            raise InputError(f"a job has {self.seconds} seconds; give 0 or more")
        if self.seed < 0:
            raise InputError(f"--seed is {self.seed}; give 0 or more")

    @property
    def file_count(self) -> int:
        return len(self.names)


class TuneJob(Job, frozen=True, kw_only=True, tag="tune"):
    """A job that turns one model into a library."""

    trials: Optional[int] = None  # in all, those of earlier runs included
    without: Tuple[str, ...] = ()
    dtype: Optional[str] = None  # None: the model's own
    samples: Tuple[str, ...] = ()  # the inputs whose .npy files follow the model
    name: str = DEFAULT_NAME  # of the library's files and functions
    tolerance: Optional[float] = None  # of the check; None takes it from ONNX Runtime's own noise

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.names) != 1:
            raise InputError("a tuning job takes one model; submit a job for each")
        if self.trials is not None and self.trials < 0:
            raise InputError(f"--trials is {self.trials}; give 0 or more")
        if self.dtype not in (None, "float16", "bfloat16"):
            raise InputError(f"--dtype is {self.dtype!r}; give float16 or bfloat16, or leave it out")
        if self.tolerance is not None and not 0 <= self.tolerance < math.inf:
            raise InputError(f"--tolerance is {self.tolerance}; give a share of 0 or more, such as 0.01")
        check_name(self.name)
        for name in self.without:
            if name not in TECHNIQUES:
                raise InputError(f"--without names {name!r}; choose from {', '.join(TECHNIQUES)}")

    @property
    def techniques(self) -> Techniques:
        return Techniques(**{TECHNIQUES[name]: False for name in self.without})

    @property
    def file_count(self) -> int:
        return 1 + len(self.samples)


class AdaptJob(Job, frozen=True, kw_only=True, tag="adapt"):
    """A job that measures some programs on a device, and makes a student for it."""

    ratio: float = 0.09  # alpha of algorithm 1
    sampler: str = "tkd"
    transfer: str = "distill"
    replay: bool = False  # its one file is then a log, which stands in for the device

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 < self.ratio <= 1:
            raise InputError(f"--ratio is {self.ratio}; give a share above 0 and at most 1, such as 0.09")
        from tkd_core.costmodel.sampling import SAMPLERS  # with NumPy, which `tkd status` would wait for

        if self.sampler not in SAMPLERS:
            raise InputError(f"there is no sampler {self.sampler!r}; choose from {', '.join(SAMPLERS)}")
        if self.transfer not in TRANSFERS:
            raise InputError(f"there is no transfer {self.transfer!r}; choose from {', '.join(TRANSFERS)}")


AnyJob = Union[TuneJob, AdaptJob]
SomeJob = TypeVar("SomeJob", bound=Job)


def make_job(kind: Type[SomeJob], **fields: object) -> SomeJob:
    """Makes a job from a caller's values, which may be NumPy's numbers, lists for tuples, or wrong."""
    try:
        plain = msgspec.to_builtins(fields, enc_hook=lambda value: value.tolist())
        return msgspec.convert(plain, kind, strict=False)
    except (AttributeError, TypeError, msgspec.ValidationError) as error:
        raise InputError(f"an argument has the wrong type ({error}); see docs/api.md") from None


def budget_seconds(minutes: Optional[float]) -> Optional[float]:
    """Turns --minutes into seconds, or refuses it."""
    if minutes is not None and not 0 < minutes * 60 < math.inf:
        raise InputError(f"--minutes is {minutes}; give a number above 0")
    return minutes and minutes * 60


def tuning_job(
    network: PathLike,
    *,
    minutes: Optional[float],
    trials: Optional[int],
    shapes: Optional[Shapes],
    inputs: Optional[Iterable[str]] = None,
    **fields: object,
) -> TuneJob:
    """Returns the job for a tuning call's keywords. With no limit given, it has the default minutes."""
    seconds = budget_seconds(DEFAULT_MINUTES if minutes is None and trials is None else minutes)
    fields["samples"] = list(inputs or ())
    return make_job(TuneJob, names=[model_name(network)], seconds=seconds, trials=trials, shapes=shapes or {}, **fields)


def less_spent(job: SomeJob, seconds: float) -> SomeJob:
    """Returns the job with so many seconds taken off its budget."""
    return job if job.seconds is None else replace(job, seconds=max(job.seconds - seconds, 0.0))


def model_name(path: PathLike) -> str:
    """Returns a model's name for messages. A file's name need not be valid text."""
    return os.fsencode(path).decode(errors="replace")


class Progress(Struct, frozen=True):
    """How far a job has come. `phase` is for people to read, and no program should depend on its words."""

    phase: str
    trials: int = 0
    seconds_left: Optional[float] = None
    latency_ms: Optional[float] = None  # the sum over tasks, once each has a working program
    notice: Optional[str] = None  # a line that should stay on the screen
    closing: bool = False  # the search is over, so that another board could no longer help


class TuneResult(Struct, frozen=True):
    """The content of result.json."""

    latency_ms: float
    untuned_ms: float
    onnxruntime_ms: float
    onnxruntime_provider: str
    max_abs_error: float
    trials: int
    seconds: float
    tasks: int
    tasks_tuned: int
    engine: str
    target: str
    threads: int
    students: int  # how many cost models the search used, the first included
    inputs: Dict[str, Tuple[str, Tuple[int, ...]]]  # element type and shape
    version: int = RESULT_VERSION
    dtype: Optional[str] = None  # that it was converted to
    tensorrt_ms: Optional[float] = None
    # A result from before the native runtime has none of these.
    outputs: Dict[str, Tuple[str, Tuple[int, ...]]] = {}
    library: Optional[str] = None  # the name of its file
    library_bytes: Optional[int] = None
    library_sha256: Optional[str] = None
    weakly_checked: Tuple[str, ...] = ()  # the outputs that had one value everywhere, on all of the check's inputs


class AdaptResult(Struct, frozen=True):
    """What an adapting job measured, and what its student gained."""

    tasks: int
    pool: int  # programs that could have been measured
    trials: int  # those that were, in earlier runs too
    students: int
    replayed: bool = False
    comparison: Optional[StudentComparison] = None  # an older host or agent gives none
