"""Gives each model of the zoo to `tkd tune`, and prints what came of it. A stopped run resumes."""

from __future__ import annotations

import argparse
import json
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import exported
import zoo
from tkd_agent.engines.installed import installed_engine
from tkd_core.report.markup import figure


def outcome(name: str, write: zoo.Writer, trials: int, folder: Path) -> str:
    """As a row of the table."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    options = write(folder / "model.onnx") or []
    command = [sys.executable, "-m", "tkd_host", "tune", "model.onnx", "--out", "out", f"--trials={trials}", *options]
    start = time.monotonic()
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    seconds = time.monotonic() - start
    (folder / "errors.txt").write_text(done.stderr)
    if done.returncode:
        verdict = "refused" if done.returncode == 2 else "**failed**"
        cells = [f"{verdict}: `{done.stderr.splitlines()[-1].partition(': ')[2].partition('; ')[0]}`", "", "", ""]
    else:
        result = json.loads((folder / "out" / "result.json").read_text())
        verdict = f"checked, {'tuned' if result['tasks_tuned'] else 'untuned'}"
        cells = [verdict, *(figure(result[f"{which}_ms"]) for which in ("latency", "untuned", "onnxruntime"))]
    title = name + f", `{' '.join(options)}`" * bool(options)
    return f"| {title} | {cells[0]} | {seconds:.0f} | {' | '.join(cells[1:])} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("build/models"), help="delete it to try them again")
    parser.add_argument("--only", default="", metavar="REGEX", help="the models whose names match")
    parser.add_argument("--exported", action="store_true", help="PyTorch's exports in place of the zoo, with no trials")
    parser.add_argument("--models", type=Path, help="also the published files in this folder")
    given, engine = parser.parse_args(), installed_engine()
    models, trials = (exported.FROM_PYTORCH, 0) if given.exported else (zoo.MODELS, 16)
    models = {**models, **(exported.published_in(given.models) if given.models else {})}
    print(f"| Model | With {engine} | Seconds | ms | Untuned | ONNX Runtime |\n" + "|---" * 6 + "|")
    for name in filter(re.compile(given.only).search, models):
        folder = given.out / f"{engine}-{trials}" / "-".join(re.findall(r"\w+", name.lower()))
        if not (folder / "row.md").exists():
            row = outcome(name, models[name], trials, folder)
            (folder / "row.md").write_text(row)
        print((folder / "row.md").read_text(), flush=True)


if __name__ == "__main__":
    main()
