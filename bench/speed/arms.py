"""One arm of the benchmark is one library, and the wall-clock time that it took. Each is made once, and kept."""

from __future__ import annotations

import json
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import Dict, List, NamedTuple, Optional, Sequence

import msgspec

from stock_runs import read_log, read_run, trials_by_task

_HERE = Path(__file__).parent
_TOKENS = {name: [1, 128] for name in ("input_ids", "attention_mask", "token_type_ids")}
SHAPES: Dict[str, Dict[str, List[int]]] = {"minilm": _TOKENS}


class Arm(msgspec.Struct):
    tuner: str
    label: str
    seconds: float
    trials: int
    tasks: int
    library: str
    ms: float = 0.0


def run_python(*command: object) -> None:
    subprocess.run([sys.executable, *map(str, command)], check=True, stdout=sys.stderr)


class Contest(NamedTuple):
    """The arms of one network."""

    name: str
    folder: Path

    @property
    def model(self) -> Path:
        path = self.folder / "model.onnx"
        if not path.exists():
            run_python(_HERE.parent / "networks.py", self.name, path)
        return path

    @property
    def shapes(self) -> Dict[str, List[int]]:
        return SHAPES.get(self.name, {})

    def tkd(self, minutes: float, seed: int = 0, without: Optional[str] = None) -> Arm:
        """The whole command, from an empty state. No minutes mean `--trials 0`."""
        budget = ["--minutes", f"{minutes:g}"] if minutes else ["--trials", "0"]
        label = " ".join(budget) + (f", without {without}" if without else "")
        command: List[object] = ["-m", "tkd_host", "tune", *(["--without", without] if without else [])]
        if without == "student":
            command = [_HERE / "xgboost_loop.py"]
        return self.arm(f"tkd-{minutes:g}-{without or 'whole'}", label, [*command, *budget], seed)

    def arm(self, name: str, label: str, command: Sequence[object], seed: int) -> Arm:
        """`command` takes the arguments of `tkd tune`."""
        out = self.folder / f"{name}-seed-{seed}"
        if not (out / "arm.json").exists():
            print(f"{self.name}: {label}, seed {seed}", file=sys.stderr)
            shutil.rmtree(out, ignore_errors=True)
            shapes = [f"--shape={name}={','.join(map(str, shape))}" for name, shape in self.shapes.items()]
            model, start = self.model, time.perf_counter()
            run_python(*command, model, "--out", out, *shapes, "--seed", seed)
            seconds, result = time.perf_counter() - start, json.loads((out / "result.json").read_text())
            arm = Arm("TKD", label, seconds, result["trials"], result["tasks"], str(out / "model.so"))
            (out / "arm.json").write_bytes(msgspec.json.encode(arm))
        return msgspec.json.decode((out / "arm.json").read_bytes(), type=Arm)

    def stock_metaschedule(self, minutes: float) -> Arm:
        """Its final compile is not counted as its time."""
        folder, library = self.folder / "stock", self.folder / "stock.so"
        if not library.exists():
            run_python(_HERE / "stock_metaschedule.py", self.model, folder, library, "--minutes", minutes)
        run = read_run(folder)
        assert run
        return Arm("Stock MetaSchedule", f"{run.round_trials} trials a round", *run.rounds[-1], run.tasks, str(library))

    def _stock_script(self, run: Path, *arguments: object) -> None:
        run_python(_HERE / "stock.py", self.model, run, "--shapes", json.dumps(self.shapes), *arguments)

    def run_stock(self, minutes: float, round_trials: int) -> Path:
        folder = self.folder / f"{self.name}-{round_trials}"
        run = read_run(folder)
        if run is None or run.rounds[-1][0] < 60 * minutes or not self._counting(folder):
            self._stock_script(folder, "--minutes", minutes, "--round", round_trials)
        return folder

    def _counting(self, folder: Path) -> Sequence[Sequence[float]]:
        """The rounds after which every task had a working program."""
        run = read_run(folder)
        return (
            [r for r in run.rounds if len(trials_by_task(read_log(folder, r[1]), valid=True)) >= run.tasks]
            if run
            else []
        )

    def stock(self, folder: Path) -> List[Arm]:
        """From the first round that counts, and from the last. Its final compile is not counted as its time."""
        run, counting, arms = read_run(folder), self._counting(folder), []
        for seconds, trials in dict.fromkeys(map(tuple, [*counting[:1], *counting[-1:]])):
            assert run
            library = self.folder / f"stock-{run.round_trials}-{run.date}-{trials}.so"
            if not library.exists():
                self._stock_script(folder, "--compile", trials, library)
            label = f"{run.round_trials} trials a round"
            arms.append(Arm("Stock Ansor", label, seconds, int(trials), run.tasks, str(library)))
        return arms
