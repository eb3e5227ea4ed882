"""The public GPU records, as the benchmarks of the GPU's search space divide them."""

from __future__ import annotations

import argparse
import json
from pathlib import Path
from typing import Iterable, List

GPUS = "v100", "k80", "mi50"
HELD_OUT = 2  # the fold that is reported on. The space's rules and the search's settings come from the other two


def parser(description: str) -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(description=description)
    made.add_argument("records", type=Path, help="the folder that docs/shipped-models.md describes")
    made.add_argument("--fold", type=int, choices=(1, 2), default=HELD_OUT, help="the folds before it are learned from")
    return made


def files(records: Path, gpus: Iterable[str], folds: Iterable[int]) -> List[Path]:
    """Lists the logs of some folds' tasks on some devices."""
    names = json.loads((records / "folds.json").read_text())
    paths = (records / gpu / f"{name}.json.gz" for fold in folds for gpu in gpus for name in names[fold])
    return [path for path in paths if path.exists()]
