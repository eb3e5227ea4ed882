"""Real searches: the student's library after a few trials, beside that of random scores after three times as many.

Both are whole jobs with no host, and with the same tilings and shipped schedules. A network's libraries are timed in
turn. Keep the machine idle; a stopped run resumes.
"""

from __future__ import annotations

import argparse
import json
import shutil
import statistics
import time
from pathlib import Path
from typing import Dict, List, Optional, Tuple

import numpy as np

from headline import BUILT, prepare, print_table
from runtimes import take_turns
from tkd_agent.jobs.standalone import StandaloneLink
from tkd_agent.jobs.tune import tune
from tkd_core.costmodel.bundle import SHIPPED_STUDENTS
from tkd_core.jobs.specs import TuneJob
from tkd_core.system.files import write_file

_TURNS, _TURN_SECONDS = 61, 0.1


def search(model: Path, student: Optional[bytes], trials: int, seed: int) -> Path:
    """Returns a job's library, and leaves its trials and seconds in a file beside that."""
    library = model.with_name(f"{'student' if student else 'random'}-{trials}-{seed}.so")
    if not library.exists():
        shutil.rmtree(work := model.with_name("work"), ignore_errors=True)
        work.mkdir()
        job, start = TuneJob(names=(model.name,), trials=trials, seed=seed), time.monotonic()
        result, content, _ = tune(job, [model], [], StandaloneLink(student, lambda _: None), work)
        library.with_suffix(".json").write_text(json.dumps([result.trials, time.monotonic() - start]))
        write_file(library, content)
    return library


def compare(name: str, given: argparse.Namespace) -> List[List[str]]:
    """A ratio is the median of the turns' own, against the geometric mean of the longer random searches."""
    prepare(name, Path(), folder := given.out / name)
    student, model = SHIPPED_STUDENTS["cpu"].read_bytes(), folder / "model.onnx"
    arms = {
        ("Random", 3 * given.trials): None,
        ("Random", given.trials): None,
        ("The student's", given.trials): student,
    }
    jobs: Dict[Tuple[str, int], List[Path]] = {arm: [] for arm in arms}
    for seed in range(given.seeds):  # the arms take turns here too, because their seconds are compared
        for arm, guide in arms.items():
            jobs[arm].append(search(model, guide, arm[1], seed))
    entrants = {library.stem: ("native", library) for some in jobs.values() for library in some}
    timed = take_turns(entrants, folder / "arrays.npz", _TURNS, _TURN_SECONDS)
    if timed.keys() != entrants.keys():
        raise SystemExit(f"a library of {name} does not give ONNX Runtime's output")
    turns = {arm: np.array([timed[library.stem].medians for library in some]) for arm, some in jobs.items()}
    baseline, rows = np.exp(np.log(next(iter(turns.values()))).mean(axis=0)), []
    for (scores, trials), some in jobs.items():
        ratios = np.median(turns[scores, trials] / baseline, axis=1)
        spent, seconds = np.median([json.loads(library.with_suffix(".json").read_text()) for library in some], axis=0)
        figures = f"{seconds:.0f}", f"{np.median(turns[scores, trials]):.2f}", ", ".join(f"{r:.3f}" for r in ratios)
        rows.append([name, scores, f"{spent:.0f}", *figures, f"{statistics.geometric_mean(ratios):.3f}"])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--networks", nargs="+", choices=BUILT, default=BUILT[:2])
    add("--trials", type=int, default=100, help="of the whole network, with the student")
    add("--seeds", type=int, default=3)
    add("--out", type=Path, default=Path("build/searches"), help="delete it to search again")
    given = parser.parse_args()
    rows = [row for name in given.networks for row in compare(name, given)]
    ratios = "Latency over the longer random search's, by seed", "Their mean"
    print_table(["Network", "Scores", "Trials", "Seconds", "ms", *ratios], rows)


if __name__ == "__main__":
    main()
