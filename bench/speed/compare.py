"""Latency against wall-clock time, for TKD and stock Ansor. Keep the machine idle; a stopped run resumes.

Every TKD figure is a whole `tkd tune` from an empty state. A network's libraries are then timed in turn, in one
process, with TVM's untuned build and ONNX Runtime.
"""

from __future__ import annotations

import argparse
import statistics
import threading
from pathlib import Path
from typing import List

import msgspec

from arms import Arm, Contest
from figures import Outcome, draw, tables
from tkd_agent.graph.artifacts import Artifacts
from tkd_agent.jobs.preparing import compile_untuned, store_networks
from tkd_agent.measure.pool import WorkerPool
from tkd_agent.verify.compare import compare
from tkd_core.jobs.specs import TECHNIQUES

NETWORKS = ["resnet18", "mobilenet-v2", "mobilenet-v3", "minilm"]
OPERATORS = ["convolution", "depthwise", "dense"]
STORED = Path(__file__).with_name("stored")
_HEADLINE_MINUTES, _SEEDS = 4.5, 3
_TURNS = 9


def time_in_turn(contest: Contest, arms: List[Arm]) -> Outcome:
    work = contest.folder / "work"
    work.mkdir(exist_ok=True)
    shapes = {name: tuple(shape) for name, shape in contest.shapes.items()}
    (network,) = store_networks([contest.name], [contest.model.read_bytes()], shapes, work)
    with WorkerPool(work, "cpu", None, threading.Event()) as workers:
        untuned = workers.build(
            lambda builder: compile_untuned(builder, network, workers.device, Artifacts.beside(network, workers.device))
        )
        paths = [str(Path(library).resolve()) for library in [str(untuned), *(arm.library for arm in arms)]]
        with workers.runner() as runner:
            turns = [runner.call(compare, network, paths, workers.device.cores, 0, timeout=900) for _ in range(_TURNS)]
    wrong = [path for path, verdict in zip(paths, turns[0].libraries) if not verdict.correct]
    assert not wrong, f"these differ from ONNX Runtime: {wrong}"
    untuned_ms, *found = (statistics.median(turn.libraries[n].ms for turn in turns) for n in range(len(paths)))
    timed = [msgspec.structs.replace(arm, ms=ms, library=Path(arm.library).name) for arm, ms in zip(arms, found)]
    processor = workers.device.target.partition("-mcpu=")[2].split()[0]
    return Outcome(contest.name, processor, timed, untuned_ms, statistics.median(t.onnxruntime_ms for t in turns))


def publish(outcomes: List[Outcome]) -> None:
    """A network takes hours, so the docs' plot keeps the last outcomes of the others."""
    path = STORED / "outcomes.json"
    newest = {each.name: each for each in (*msgspec.json.decode(path.read_bytes(), type=List[Outcome]), *outcomes)}
    outcomes = [newest[name] for name in NETWORKS]
    path.write_bytes(msgspec.json.encode(outcomes) + b"\n")
    draw(outcomes, STORED.parents[2] / "docs" / "speed.svg")


def network_arms(contest: Contest, given: argparse.Namespace) -> List[Arm]:
    arms = [contest.tkd(minutes) for minutes in given.minutes]
    if _HEADLINE_MINUTES in given.minutes and contest.name in given.seeds_on:
        arms += [contest.tkd(_HEADLINE_MINUTES, seed) for seed in range(1, _SEEDS)]
    if contest.name in given.ablate:
        arms += [
            contest.tkd(given.ablation_minutes, seed)
            for seed in range(1 if given.ablation_minutes in given.minutes else 0, _SEEDS)
        ]
        arms += [contest.tkd(given.ablation_minutes, without=name) for name in (*TECHNIQUES, "student")]
    stored = [run for folder in (STORED, *given.stock) for run in sorted(folder.glob(f"{contest.name}-[0-9]*"))]
    return arms + [arm for run in stored for arm in contest.stock(run)]


def operator_arms(contest: Contest) -> List[Arm]:
    live = [arm for trials in (16, 64) for arm in contest.stock(contest.run_stock(3, trials))]
    return [contest.tkd(0), contest.tkd(0.5), *live]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--out", type=Path, default=Path("build/speed"), help="delete it to measure again")
    add("--quick", action="store_true", help="single operators, on which both tuners run live")
    add("--networks", nargs="+", choices=NETWORKS + OPERATORS)
    add("--minutes", nargs="+", type=float, default=[0, 1.5, _HEADLINE_MINUTES, 20], help="0 is --trials 0")
    add("--seeds-on", nargs="*", default=NETWORKS[:2], metavar="NETWORK", help="three seeds at 4.5 minutes")
    add("--ablate", nargs="*", default=NETWORKS[:1], metavar="NETWORK", help="each technique switched off")
    add("--ablation-minutes", type=float, default=1.5)
    add("--stock", nargs="*", type=Path, default=[], metavar="DIR", help="more folders of stored stock runs")
    add("--publish", action="store_true", help="put these networks' outcomes in the docs' plot")
    given = parser.parse_args()

    outcomes = []
    for name in given.networks or (OPERATORS if given.quick else NETWORKS):
        contest = Contest(name, given.out / name)
        outcomes.append(time_in_turn(contest, operator_arms(contest) if given.quick else network_arms(contest, given)))
        print(tables(outcomes[-1:]), flush=True)
    stem = given.out / ("quick" if given.quick else "speed")
    stem.with_suffix(".json").write_bytes(msgspec.json.encode(outcomes))
    draw(outcomes, stem.with_suffix(".svg"))
    if given.publish:
        publish(outcomes)


if __name__ == "__main__":
    main()
