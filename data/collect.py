"""Measures programs of the built-in spread of tasks, with the agent's own search, builder and runner.

With no --model the programs are unguided samples; with one they are what that student's search proposes.
Records are appended to the log, and a run that is stopped resumes from it.
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from tkd_agent.preparing import distinct_tasks, store_networks
from tkd_agent.search import Search, evenly
from tkd_agent.spread import spread_model
from tkd_agent.standalone import StandaloneLink
from tkd_agent.workers.workshop import Workshop
from tkd_core.records import LogWriter, read_logs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("log", type=Path)
    parser.add_argument("--trials", type=int, required=True, help="stop when the log holds this many")
    parser.add_argument("--model", type=Path, help="the bundle that guides the search")
    arguments = parser.parse_args()

    folder = arguments.log.with_suffix(".work")
    folder.mkdir(parents=True, exist_ok=True)
    writer = LogWriter()
    link = StandaloneLink(
        arguments.model and arguments.model.read_bytes(),
        lambda records: writer.append(arguments.log, records),
        lambda progress: print(progress, file=sys.stderr),
    )
    history = read_logs([arguments.log]).records if arguments.log.exists() else []
    with Workshop(folder, "cpu", None, link.stop) as workshop:
        tasks = distinct_tasks(workshop, store_networks(["spread"], [spread_model()], {}, folder))
        Search(workshop, tasks, link, history).run(arguments.trials, priority=evenly)


if __name__ == "__main__":
    main()
