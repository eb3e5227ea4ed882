"""Measures programs of the training workloads, with the agent's own search, builder and runner.

With no --model, chance takes the student's place. Every task gets the same number of trials. Records are appended to
the log, and a run that is stopped resumes from it.
"""

from __future__ import annotations

import argparse
from functools import partial
from pathlib import Path
from types import SimpleNamespace

from tqdm import tqdm

from tkd_agent.engines.protocol import Extraction
from tkd_agent.frontend.inputs import sample_inputs
from tkd_agent.jobs.preparing import distinct_tasks, store_networks
from tkd_agent.jobs.standalone import StandaloneLink
from tkd_agent.jobs.testbeds.machine import FOOTPRINT
from tkd_agent.jobs.workloads import training_model
from tkd_agent.measure.pool import WorkerPool
from tkd_agent.search.tuner import ROUND_TRIALS, Tuner
from tkd_core.ir.computation import Computation
from tkd_core.jobs.specs import Techniques
from tkd_core.records.logs import LogWriter, read_logs

_TASKS_A_ROUND = 8


def in_int8(model: bytes, folder: Path) -> bytes:
    """Has ONNX Runtime quantise the workloads. Their scales do not matter, so one input is enough."""
    from onnxruntime import quantization

    (network,) = store_networks(["workloads"], [model], {}, folder)
    path = folder / "int8.onnx"
    path.write_bytes(model)
    reader = SimpleNamespace(get_next=partial(next, iter([sample_inputs(network.inputs, 0)]), None))
    quantization.quantize_static(path, path, reader, per_channel=True)
    return path.read_bytes()


def is_wanted_in_int8(computation: Computation) -> bool:
    """Any picture is one word deep, which would make two workloads twins of the MobileNets' first layers."""
    is_twin = any(nest.reduction == (3, 3, 1) and nest.spatial[-1] <= 32 for nest in computation)
    return "int8" in computation[-1].dtype and not is_twin


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("log", type=Path)
    parser.add_argument("--trials", type=int, required=True, help="stop when the log holds this many of each task")
    parser.add_argument("--model", type=Path, help="the bundle that guides the search")
    parser.add_argument("--int8", action="store_true", help="measure the workloads' quantised tasks instead")
    arguments = parser.parse_args()

    folder = arguments.log.with_suffix(".work")
    folder.mkdir(parents=True, exist_ok=True)
    writer = LogWriter()
    student = arguments.model and arguments.model.read_bytes()
    link = StandaloneLink(student, lambda records: writer.append(arguments.log, records))
    history = read_logs([arguments.log]).records if arguments.log.exists() else []
    with WorkerPool(folder, "cpu", None, link.stop) as workers:
        model = in_int8(training_model(), folder) if arguments.int8 else training_model()
        tasks = distinct_tasks(workers, store_networks(["training workloads"], [model], {}, folder))
        tasks = [task for task in tasks if not arguments.int8 or is_wanted_in_int8(task.computation)]
        search = Tuner(
            workers,
            Extraction(tasks, [], {}, 0, FOOTPRINT),
            link,
            history,
            techniques=Techniques(shipped_schedules=False),
        )
        with tqdm(total=arguments.trials * len(tasks), initial=search.trials, mininterval=10) as bar:
            while waiting := [s for s in search.states.values() if s.trials < arguments.trials and not s.exhausted]:
                turn = sorted(waiting, key=lambda state: state.trials)[:_TASKS_A_ROUND]
                search.play([(state, ROUND_TRIALS) for state in turn])
                bar.update(search.trials - bar.n)


if __name__ == "__main__":
    main()
