"""The command-line options that `tkd` and `tkd-agent` share."""

from __future__ import annotations

import argparse
import re
from typing import Any, Dict, Tuple


def _shape(text: str) -> Tuple[str, Tuple[int, ...]]:
    name, _, sizes = text.rpartition("=")
    if not name or not re.fullmatch(r"[1-9][0-9]{0,9}([,x] ?[1-9][0-9]{0,9})*", sizes):
        raise argparse.ArgumentTypeError(f"{text!r} is not an input's name and sizes, such as x=1,3,224,224")
    return name, tuple(map(int, re.split("[,x]", sizes)))


def _seed(text: str) -> int:
    if not re.fullmatch("[0-9]{1,9}", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 0 to 999999999")
    return int(text)


def add_seed(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--seed", type=_seed, default=0, help="for all random draws (default: 0)")


def add_job_options(parser: argparse.ArgumentParser, minutes_default: str) -> None:
    add = parser.add_argument
    add("--minutes", type=float, metavar="M", help=f"the time for the whole command (default: {minutes_default})")
    add("--shape", type=_shape, action="append", default=[], metavar="x=1,3,224,224", help="an input's sizes; repeats")
    add("--target", default="cpu", help="cpu, cuda, or a TVM target that the agent's machine runs (default: cpu)")
    add("--threads", type=int, metavar="N", help="for the library (default: every core that the agent may use)")
    add_seed(parser)


def job_options(arguments: argparse.Namespace) -> Dict[str, Any]:
    plain = {name: getattr(arguments, name) for name in ("minutes", "target", "threads", "seed")}
    return {**plain, "shapes": dict(arguments.shape)}


def add_config(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", metavar="FILE", help="more options, a line each, such as: name = board")


def add_tune_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("network", metavar="MODEL.onnx")
    parser.add_argument("--out", required=True, metavar="DIR", help="for model.so, records.json and result.json")
    parser.add_argument(
        "--trials",
        type=int,
        metavar="N",
        help="stop at this many measurements, earlier runs' included; 0 does not search",
    )
    parser.add_argument("--dtype", help="float16 tunes in half precision (default: the model's own)")
    parser.add_argument("--model", metavar="FILE", help="the cost model to start from (default: the shipped student)")
    parser.add_argument(
        "--without",
        action="append",
        default=[],
        metavar="NAME",
        help="switch off one technique, to see its worth; repeats",
    )
    add_job_options(parser, "5, or no limit with --trials")
