"""When TVM fails on a whole network, finds an operator on which it fails alone."""

from __future__ import annotations

import tempfile
import time
from contextlib import contextmanager
from typing import Iterator, List, Optional

from tkd_agent.frontend.network import Network
from tkd_agent.frontend.refusals import cutting
from tkd_agent.graph.assembly import build_untuned
from tkd_agent.jobs.link import Link
from tkd_agent.measure.pool import WorkerPool
from tkd_agent.measure.worker import Builder, CallFailed, CallTimedOut
from tkd_agent.verify.compare import is_correct
from tkd_agent.verify.single_operators import cut_out
from tkd_core.errors import InputError, Interrupted, TkdError
from tkd_core.jobs.specs import Progress

_SECONDS = 60  # after which no further operator is tried


class Broken(TkdError):
    """Not even the untuned library compiles and runs."""


class Misread(TkdError):
    """Not even the untuned library agrees with ONNX Runtime."""


@contextmanager
def naming_the_operator(workers: WorkerPool, network: Network, seed: int, link: Link) -> Iterator[None]:
    """If the body finds that TVM fails on the network, this adds the operator at fault to the error."""
    try:
        yield
    except (Broken, Misread) as fault:
        link.progress(Progress("looking for the operator at fault"))
        culprit = _find_culprit(workers, network, seed, type(fault))
        if culprit is None:
            raise
        nodes = [node for node in network.graph().graph.node if set(node.output).intersection(culprit.outputs)]
        raise TkdError(f"{fault}; {culprit.name} fails by itself too, so {cutting(network, nodes)}") from None


def _find_culprit(workers: WorkerPool, network: Network, seed: int, fault: type) -> Optional[Network]:
    """Only one that fails in the same way counts."""
    starts: List[float] = []  # of the tries, so that a wait for the lock does not count
    culprits: List[Network] = []

    def try_alone(builder: Builder, isolated: Network) -> None:
        starts.append(time.monotonic())
        if not culprits and starts[-1] - starts[0] < _SECONDS and _fault_of(builder, workers, isolated, seed) is fault:
            culprits.append(isolated)

    try:
        with tempfile.TemporaryDirectory(dir=workers.folder) as folder:
            control, *operators = workers.build(lambda one: one.call(cut_out, network, seed, folder, timeout=_SECONDS))
            workers.share_out(try_alone, operators)
            if culprits and workers.build(lambda one: _fault_of(one, workers, control, seed)) is not None:
                return None  # the machine is at fault
    except Interrupted:
        raise
    except (CallFailed, TkdError, OSError):  # the user needs the first fault, not this one
        return None
    return culprits[0] if culprits else None


def _fault_of(builder: Builder, workers: WorkerPool, isolated: Network, seed: int) -> Optional[type]:
    library = f"{isolated.path}.so"
    try:
        builder.call(build_untuned, isolated, workers.device, library, timeout=_SECONDS)
        return None if builder.call(is_correct, isolated, library, seed, timeout=_SECONDS) else Misread
    except (CallTimedOut, InputError):  # which says nothing of the operator in its network
        return None
    except CallFailed:
        return Broken
