"""One job of a host's, from its inputs to its last message."""

from __future__ import annotations

import ctypes
import logging
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Callable, Tuple

from tkd_agent.service.host_link import HostLink, Inputs
from tkd_core.errors import InputError, Interrupted, TkdError, gist
from tkd_core.jobs.specs import TuneJob
from tkd_core.protocol.messages import Failure, JobResult
from tkd_core.system.files import lack_of_room, make_writable_folder

Perform = Callable[[Inputs, HostLink, Path], Tuple[JobResult, bytes]]

_log = logging.getLogger(__name__)


def tune_or_adapt(inputs: Inputs, link: HostLink, folder: Path) -> Tuple[JobResult, bytes]:
    from tkd_agent.jobs.adapt import adapt
    from tkd_agent.jobs.tune import tune

    if isinstance(inputs.spec, TuneJob):
        tuned, library, profile = tune(inputs.spec, inputs.models, inputs.history, link, folder)
        return JobResult(tuned=tuned, account=profile), library
    adapted, bundle, profile = adapt(inputs.spec, inputs.models, inputs.history, link, folder)
    return JobResult(adapted=adapted, account=profile), bundle


def work(perform: Perform, link: HostLink, folder: Path) -> None:
    """The folder is kept if it may help a resumed run, or explain a failure."""
    keep, content = False, b""
    try:
        if full := lack_of_room(folder.parent, "agent"):
            raise TkdError(full)
        make_writable_folder(folder)
        outcome, content = perform(link.inputs(), link, folder)
    except Interrupted:
        return
    except Exception as error:  # the service outlives any job
        failure = error if isinstance(error, TkdError) else TkdError(f"the agent failed: {gist(error)}")
        if full := lack_of_room(folder.parent, "agent"):
            failure = TkdError(full)
        elif failure is not error:
            _log.exception("job %s failed", link.job)
        _log.info("job %s failed: %s", link.job, failure)
        outcome = JobResult(failure=Failure(failure.exit_code, str(failure)[:4000]))
        keep = not full and not isinstance(failure, InputError)
    with suppress(TkdError):  # it is then sent from memory
        link.finish(outcome, content)
    if not keep:
        shutil.rmtree(folder, ignore_errors=True)


def release_memory() -> None:
    """glibc keeps what a job freed."""
    getattr(ctypes.CDLL(None), "malloc_trim", lambda _: None)(0)
