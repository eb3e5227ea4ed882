"""How a job went, as the board that finished it saw it. It travels with the result, and the report shows it."""

from __future__ import annotations

from typing import Dict, List, Optional, Tuple

from msgspec import Struct


class Moment(Struct, frozen=True, array_like=True):
    """The state of a job at the end of one round."""

    seconds: float  # since the job began
    trials: int
    latency_ms: Optional[float]  # the estimate of the progress line
    celsius: Optional[float]
    throttled: bool


class Part(Struct, frozen=True):
    """A task of the compiled network, or the fixed kernels of one layer."""

    name: str
    shapes: str  # of its operands and its result
    way: str
    calls: int
    ms: float  # of all its calls
    measured: bool  # else `ms` is an estimate
    operations: float  # of all its calls
    trials: int
    origin: str  # of its schedule


class KernelProfile(Struct, frozen=True, omit_defaults=True):
    """One call of a kernel, timed inside its network. Copying the inputs and the outputs counts as one too."""

    name: str
    nodes: List[str]  # of the ONNX model
    ms: Optional[float] = None
    shape: str = ""  # of its result
    algorithm: str = ""
    operations: int = 0
    launches: int = 1  # which only a GPU's kernel has more of
    chain: int = 0  # the number of the chain that it runs in, from 1


class NetworkProfile(Struct, frozen=True):
    """A whole call of a library, and its kernels in the order in which they run."""

    latency_ms: float
    kernels: List[KernelProfile]


class Round(Struct, frozen=True):
    """Of an adapting job. Programs are counted by tenths of their task's range of scores, lowest first."""

    pool: List[int]
    chosen: List[int]
    accuracy: Optional[float] = None  # of the student that chose: pairs in order, among the last round's programs


class Profile(Struct, frozen=True, kw_only=True):
    """All that a job has noted of itself for its report."""

    names: List[str] = []  # of the models
    device: str = ""
    earlier_trials: int = 0  # that it went on from
    activities: Dict[str, float] = {}  # seconds
    moments: List[Moment] = []
    parts: List[Part] = []
    kernels: List[KernelProfile] = []  # of the library that was shipped
    peak_operations: float = 0  # a second
    # A program's predicted and measured log speed, less the mean of its task's programs in that round.
    predictions: List[Tuple[float, float]] = []
    failures: Dict[str, int] = {}
    rounds: List[Round] = []
    notices: List[str] = []
