"""Adapts the student to a kind of board, tunes a list of models on all boards of that kind, and collects the libraries.

python examples/tune_models.py a.onnx b.onnx --device tx2-1 --target cuda --out libraries --key client.key
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from tkd_core.client import Client, Progress, TkdError


def show(progress: Progress) -> None:
    if progress.notice or progress.phase.startswith("waiting"):
        print(progress.notice or progress.phase, file=sys.stderr)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--out", type=Path, required=True, help="gets a folder for each model, and student.onnx")
    parser.add_argument("--host", default="tcp://127.0.0.1:7470")
    parser.add_argument("--key")
    parser.add_argument("--device", help="a board, which stands for its kind")
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--minutes", type=float, default=5, help="for adapting, and for each model")
    parser.add_argument("--trials", type=int, help="for each model")
    parser.add_argument("--ratio", type=float, default=0.09, help="the share of the pool that adapting measures")
    given = parser.parse_args()
    if len({model.stem for model in given.models}) < len(given.models):
        parser.error("two models have one name, and would share a folder; rename one")
    common = {"device": given.device, "target": given.target, "minutes": given.minutes}

    with Client(given.host, given.key) as client:
        print("adapting", file=sys.stderr)
        client.collect(client.adapt(given.models, ratio=given.ratio, **common), given.out / "student.onnx", show)

        # The host starts these from the adapted student. All are queued at once, so that no board is idle.
        jobs = {model: client.tune(model, trials=given.trials, **common) for model in given.models}
        failures = 0
        for model, job in jobs.items():
            print(f"tuning {model}, as job {job}", file=sys.stderr)
            try:
                client.collect(job, given.out / model.stem, show)
            except TkdError as error:
                print(f"{model}: {error}", file=sys.stderr)
                failures += 1
            else:
                print(given.out / model.stem / "model.so")
                client.release(job)
    return 1 if failures else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except TkdError as error:
        print(error, file=sys.stderr)
        sys.exit(error.exit_code)
