"""The trials a minute of an emulated Arm agent, with the host's builders and building for itself.

The agent runs under qemu and the builder does not, so this shows how much work leaves the board. It is no board's
speed. The agent that builds for itself has a C compiler that is not emulated, which favours it.
"""

from __future__ import annotations

import argparse
import json
import tempfile
import time
from pathlib import Path
from typing import Dict

from arm import emulated_python
from rig import Rig
from tkd_agent.jobs.workloads import acceptance_model
from tkd_core.jobs.specs import TuneJob
from tkd_core.protocol.messages import ENDED
from tkd_core.system.files import write_file

AGENTS = {"with a builder, and no TVM": "light", "building for itself": "tvm"}


def run_job(kind: str, model: bytes, trials: int) -> Dict[str, float]:
    """The rate is that of the search: from its start until its last batch has reached the host."""
    with tempfile.TemporaryDirectory() as folder, Rig(Path(folder)) as rig:
        rig.start_host()
        rig.start_agent("board", python=emulated_python(kind))
        if kind == "light":
            rig.start_builder("desk", slots=2)
        with rig.client() as client:
            job = client.submit(TuneJob(names=("tiny",), trials=trials, threads=1, without=("updates",)), [model])
            began, last, measured = None, 0.0, 0
            while (status := client.job(job)).state not in ENDED:
                if began is None and status.progress and status.progress.phase == "tuning":
                    began = time.monotonic()
                if status.records > measured:
                    last, measured = time.monotonic(), status.records
                time.sleep(0.2)
    if not status.outcome.tuned or began is None:
        raise RuntimeError(f"the job did not search: {status.outcome.failure}")
    return {"trials": measured, "rate": 60 * measured / (last - began), "seconds": status.outcome.tuned.seconds}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=100)
    parser.add_argument("--work", type=Path, default=Path("build/arm"))
    given = parser.parse_args()
    given.work.mkdir(parents=True, exist_ok=True)
    print("| The emulated agent | Trials | Trials a minute | The whole job, s |\n|---|---|---|---|")
    rates = []
    for name, kind in AGENTS.items():
        kept = given.work / f"builders-{kind}-{given.trials}.json"
        if not kept.exists():
            write_file(kept, json.dumps(run_job(kind, acceptance_model(), given.trials)).encode())
        found = json.loads(kept.read_text())
        rates.append(found["rate"])
        print(f"| {name} | {found['trials']} | {found['rate']:.1f} | {found['seconds']:.0f} |", flush=True)
    print(f"The builder gives {rates[0] / rates[1]:.1f} times the trials a minute.")


if __name__ == "__main__":
    main()
