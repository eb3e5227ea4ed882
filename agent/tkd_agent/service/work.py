"""One job of a host's, from its inputs to its last message."""

from __future__ import annotations

import logging
import shutil
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Callable, Tuple

from tkd_agent.service.host_link import HostLink, Inputs
from tkd_core.errors import InputError, Interrupted, TkdError, gist
from tkd_core.jobs.specs import TuneJob
from tkd_core.protocol.messages import LONGEST_TEXT, Failure, JobResult
from tkd_core.system.files import lack_of_room, make_writable_folder
from tkd_core.system.folders import Watch

# What runs a job, in the job's own thread. It is given a work folder, and returns the result with the library or the
# bundle. It raises Interrupted once the link's `stop` is set. Tests and benchmarks give the service their own.
Perform = Callable[[Inputs, HostLink, Path], Tuple[JobResult, bytes]]

_log = logging.getLogger(__name__)


def tune_or_adapt(inputs: Inputs, link: HostLink, folder: Path) -> Tuple[JobResult, bytes]:
    """Run a job of either kind, and return its result with its library or bundle. It is the usual `Perform`."""
    from tkd_agent.jobs.adapt import adapt
    from tkd_agent.jobs.tune import tune

    if isinstance(inputs.spec, TuneJob):
        tuned, library, profile = tune(inputs.spec, inputs.models, inputs.history, link, folder)
        return JobResult(tuned=tuned, account=profile), library
    adapted, bundle, profile = adapt(inputs.spec, inputs.models, inputs.history, link, folder)
    return JobResult(adapted=adapted, account=profile), bundle


def work(perform: Perform, link: HostLink, folder: Path) -> None:
    """Run the link's job in `folder`, and spool its result or its failure.

    A job that is stopped, or whose folder is deleted, spools neither, and the host gives it out again. The host counts
    each such start. The folder stays if it may help a resumed run, or explain a failure.
    """
    keep, content = False, b""
    with ExitStack() as watching:
        watch = None
        try:
            assignment = link.take()  # first, so that the start counts
            if full := lack_of_room(folder.parent, "agent"):
                raise TkdError(full)
            make_writable_folder(folder)
            watch = watching.enter_context(closing(Watch(folder)))
            result, content = perform(link.inputs(assignment, folder), link, folder)
        except Exception as error:  # the service outlives any job
            if watch and watch.is_gone:
                with suppress(TkdError):  # it is then sent from memory
                    link.notify(f"{folder} was deleted on the board, so the job begins again from the host's records")
                return
            if isinstance(error, Interrupted) or link.is_abandoned:
                return
            full = lack_of_room(folder.parent, "agent")
            failure = TkdError(full) if full else _explain(error, link.job)
            _log.info("job %s failed: %s", link.job, failure)
            # A file's name need not be valid text, and a failure that cannot be sent would begin the job again.
            message = str(failure).encode(errors="replace").decode()
            result = JobResult(failure=Failure(failure.exit_code, message[:LONGEST_TEXT]))
            keep = not full and not isinstance(failure, InputError)
    with suppress(TkdError):  # it is then sent from memory
        link.finish(result, content)
    if not keep:
        shutil.rmtree(folder, ignore_errors=True)


def _explain(error: Exception, job: str) -> TkdError:
    if isinstance(error, TkdError):
        return error
    _log.exception("job %s failed", job)
    return TkdError(f"the agent failed: {gist(error)}")
