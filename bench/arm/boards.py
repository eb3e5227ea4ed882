"""Compiles networks for this machine and for boards, twice each, and says how each library was checked.

`tkd compile` runs a board's library in a C program under qemu. The seconds are those of the whole
command on this machine, and say nothing of a board. Results are kept in --work, so a stopped run goes on.
"""

from __future__ import annotations

import argparse
import json
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, Dict, List

from arm import newest_glibc
from tkd_agent.engines.installed import installed_engine
from tkd_core.system.files import write_file

HERE = "here"


def timed(command: List[str], model: Path, out: Path, *options: str) -> Dict[str, Any]:
    shape = ["--shape", "1x128"] if model.stem == "minilm" else []
    start = time.monotonic()
    arguments = [sys.executable, "-m", *command, str(model), "--out", str(out), *shape, *options]
    done = subprocess.run(arguments, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return {**json.loads((out / "result.json").read_text()), "seconds": time.monotonic() - start}


def row(model: Path, board: str, out: Path) -> str:
    options = [] if board == HERE else ["--board", board]
    first = timed(["tkd_host", "compile"], model, out / "first", *options)
    if board == HERE:  # the baseline is the nearest thing that tuning has
        again = timed(["tkd_host", "compile"], model, out / "again")
        other = f"{timed(['tkd_agent', 'tune'], model, out / 'tuned', '--trials', '0')['seconds']:.1f}"
    else:
        again, other = timed(["tkd_host", "compile"], model, out / "again", *options, "--no-qemu"), ""
    needs = "" if board == HERE else ".".join(map(str, newest_glibc(out / "first/libmodel.so")))
    cells = (
        model.stem, board, first["check"], f"{first['max_abs_error']:.1e}",
        f"{first['tasks_tuned']} of {first['tasks']}", needs,
        "yes" if first["library_sha256"] == again["library_sha256"] else "NO",
        f"{first['seconds']:.1f}", f"{again['seconds']:.1f}", other,
    )  # fmt: skip
    shutil.rmtree(out)
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--boards", nargs="+", default=[HERE, "pi4", "tx2"])
    parser.add_argument("--work", type=Path, default=Path("build/arm"))
    given = parser.parse_args()
    given.work.mkdir(parents=True, exist_ok=True)
    print(
        "| Network | For | Check | Largest error | Tasks tuned | Newest glibc | Same bytes | Seconds "
        "| Again, with no qemu | `tune --trials 0` |\n" + "|---" * 10 + "|"
    )
    for model in given.models:
        for board in given.boards:
            kept = given.work / f"{installed_engine()}-{model.stem}-{board}.md"
            if not kept.exists():
                write_file(kept, row(model, board, kept.with_suffix("")).encode())
            print(kept.read_text(), flush=True)


if __name__ == "__main__":
    main()
