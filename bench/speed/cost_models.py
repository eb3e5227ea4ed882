"""The TKD paper's end-to-end comparison: one search and equal trials, with TenSet-MLP, TLP or our student.

All three learn from the same records. No task gets a warm start, no model is retrained or corrected, and
near-duplicates are not pruned by score, so only the cost model differs.
Keep the machine idle; a stopped run resumes.
"""

from __future__ import annotations

import argparse
import os
from pathlib import Path
from typing import Dict, List

from arms import Contest, run_python
from compare import NETWORKS, time_in_turn
from figures import tables

_HERE = Path(__file__).parent


def train_models(folder: Path) -> Dict[str, List[object]]:
    """The command that tunes with each."""
    log, teacher = folder / "lowered" / "records.json", folder / "teacher.safetensors"
    tenset, tlp, student = (folder / f"{name}.onnx" for name in ("tenset", "tlp", "student"))
    train = "-m", "tkd_host", "train", log, "--out"
    recipes: Dict[Path, List[object]] = {
        log: [_HERE / "lowered.py", log.parent],
        tenset: [_HERE / "tenset_mlp.py", log.parent, tenset],
        tlp: [*train, tlp, "--arch", "tlp"],
        teacher: [*train, teacher],
        student: [*train, student, "--teacher", teacher],
    }
    for path, command in recipes.items():
        if not path.exists():
            run_python(*command)
    os.environ["TENSET_MLP"] = str(tenset.resolve())
    alone = "-m", "tkd_agent", "tune", "--model"
    return {"TenSet-MLP": [_HERE / "tenset_loop.py"], "TLP": [*alone, tlp], "our student": [*alone, student]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--out", type=Path, default=Path("build/cost-models"), help="delete it to measure again")
    add("--networks", nargs="*", choices=NETWORKS, default=NETWORKS[:1])
    add("--trials", type=int, default=200)
    add("--seeds", type=int, default=3)
    given = parser.parse_args()
    commands = train_models(given.out)
    options = "--trials", given.trials, "--without", "library", "--without", "pruning", "--without", "correction"
    for network in given.networks:
        contest = Contest(network, given.out / network)
        arms = [
            contest.arm(f"{name}-{given.trials}", f"with {name}", [*command, *options], seed)
            for seed in range(given.seeds)
            for name, command in commands.items()
        ]
        print(tables([time_in_turn(contest, arms)]), flush=True)


if __name__ == "__main__":
    main()
