"""The command-line options that `tkd` and `tkd-agent` share."""

from __future__ import annotations

import argparse
import os
import re
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Callable, Dict, Tuple, Union

if TYPE_CHECKING:
    from tkd_core.cli.console import Commands

_SIZE = "[1-9][0-9]{0,9}"
_SIZES = re.compile(rf"[\[(]? *({_SIZE}( *[,x\u00d7* ] *{_SIZE})* *,? *)?[\])]?", re.IGNORECASE)


def _shape(text: str) -> Tuple[str, Tuple[int, ...]]:
    """The sizes follow the last = or colon, so a name may hold either."""
    cut = max(text.rfind("="), text.rfind(":"))
    name, sizes = text[: max(cut, 0)].strip().strip("\"'"), " ".join(text[cut + 1 :].split())
    if not sizes or not _SIZES.fullmatch(sizes) or (sizes[0] in "[(") != (sizes[-1] in "])"):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not an input's name and sizes, such as x=1,3,224,224; put spaces and brackets in quotes"
        )
    return name, tuple(map(int, re.findall("[0-9]+", sizes)))


def _input(text: str) -> Tuple[str, str]:
    name, _, path = text.partition("=")
    if not name or not path:
        raise argparse.ArgumentTypeError(f"{text!r} is not an input's name and a file, such as x=image.npy")
    return name, os.path.expanduser(path)


def _fixed(text: str) -> Tuple[str, Union[float, str]]:
    name, _, value = text.partition("=")
    if not name or not value:
        raise argparse.ArgumentTypeError(f"{text!r} is not an input's name and a number or a file, such as rate=16000")
    if value.lower() in ("false", "true"):
        return name, int(value.lower() == "true")
    for kind in (int, float):
        with suppress(ValueError):
            return name, kind(value)
    return name, os.path.expanduser(value)


def add_input(parser: argparse.ArgumentParser, purpose: str) -> None:
    """Adds `--input`, with `purpose` as its help."""
    parser.add_argument("--input", type=_input, action="append", default=[], metavar="x=FILE.npy", help=purpose)


def _seed(text: str) -> int:
    if not re.fullmatch("[0-9]{1,9}", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 0 to 999999999")
    return int(text)


def add_seed(parser: argparse.ArgumentParser) -> None:
    """Adds `--seed`."""
    parser.add_argument("--seed", type=_seed, default=0, help="for all random draws (default: 0)")


def add_shape(parser: argparse.ArgumentParser) -> None:
    """Adds `--shape`."""
    add = parser.add_argument
    add("--shape", type=_shape, action="append", default=[], metavar="x=1,3,224,224", help="an input's sizes; repeats")


def add_job_options(parser: argparse.ArgumentParser, minutes_default: str) -> None:
    """Adds the options that tuning and adapting share."""
    add = parser.add_argument
    add("--minutes", type=float, metavar="M", help=f"the time for the whole command (default: {minutes_default})")
    _add_target_options(parser)


def _add_target_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_shape(parser)
    add("--target", default="cpu", help="cpu, cuda, opencl, or a TVM target that the agent runs (default: cpu)")
    add("--threads", type=int, metavar="N", help="for the library (default: every core that the agent may use)")
    add_seed(parser)


def job_options(arguments: argparse.Namespace) -> Dict[str, Any]:
    """Returns the keywords of a job, from the options that `add_job_options` added."""
    plain = {name: getattr(arguments, name) for name in ("minutes", "target", "threads", "seed")}
    return {**plain, "shapes": dict(arguments.shape)}


def add_config(parser: argparse.ArgumentParser) -> None:
    """Adds `--config`."""
    parser.add_argument("--config", metavar="FILE", help="more options, a line each, such as: name = board")


def _add_library_options(parser: argparse.ArgumentParser, out_holds: str) -> None:
    parser.add_argument("network", metavar="MODEL.onnx")
    parser.add_argument("--out", required=True, metavar="DIR", help=out_holds)
    parser.add_argument("--name", default="model", help="det gives libdet.so, det.h and det_run (default: model)")
    parser.add_argument("--dtype", help="float16 or bfloat16 computes in 16 bits (default: the model's own)")
    parser.add_argument("--model", metavar="FILE", help="the cost model to start from (default: the shipped student)")


def add_compile_command(command: Commands, run: Callable[[argparse.Namespace], None]) -> None:
    """Adds `compile` with its options."""
    purpose = "build a library with no measuring, for this machine or a board"
    parser = command("compile", run, purpose, "model.onnx --out out --board pi4")
    _add_library_options(parser, "for the library and its result")
    add = parser.add_argument
    add("--board", metavar="NAME", help="pi4, pi5, nano, tx2, xavier, orin or rk3588 (default: this machine)")
    add("--records", action="append", default=[], metavar="PATH", help="a job's folder, decision or log; repeats")
    add("--no-qemu", dest="qemu", action="store_false", help="check a stand-in for this machine, which is quicker")
    add_network_options(parser)
    _add_target_options(parser)


def compile_options(arguments: argparse.Namespace) -> Dict[str, Any]:
    """Returns the keywords of a compiling call, from the options that `add_compile_command` added."""
    names = "board", "records", "qemu", "model", "dtype", "name", "target", "threads", "seed"
    plain = {name: getattr(arguments, name) for name in names}
    return {**plain, **network_options(arguments), "shapes": dict(arguments.shape)}


def add_tune_options(parser: argparse.ArgumentParser) -> None:
    """Adds the model and the options of `tune`."""
    _add_library_options(parser, "for the library, its records and its report")
    parser.add_argument(
        "--trials",
        type=int,
        metavar="N",
        help="stop at this many measurements, earlier runs' included; 0 does not search",
    )
    parser.add_argument(
        "--without",
        action="append",
        default=[],
        metavar="NAME",
        help="switch off one technique, to see its worth; repeats",
    )
    add_network_options(parser)
    add_job_options(parser, "5, or no limit with --trials")


def add_network_options(parser: argparse.ArgumentParser) -> None:
    """Adds the options that edit a model, and that say how the result is checked."""
    add_input(parser, "real data to check the result on; repeats (default: seeded data)")
    parser.add_argument(
        "--tolerance",
        type=float,
        metavar="X",
        help="the share by which outputs may differ from ONNX Runtime's (default: 0.001, and its own noise)",
    )
    parser.add_argument(
        "--outputs", action="append", default=[], metavar="NAME", help="end the model at this tensor; repeats"
    )
    parser.add_argument(
        "--fix",
        type=_fixed,
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="make an input a constant, from a number or a .npy file; repeats",
    )


def network_options(arguments: argparse.Namespace) -> Dict[str, Any]:
    """Returns the keywords of the options that `add_network_options` added."""
    edits = {"outputs": arguments.outputs, "fix": dict(arguments.fix)}
    return {**edits, "inputs": dict(arguments.input), "tolerance": arguments.tolerance}


def tune_options(arguments: argparse.Namespace) -> Dict[str, Any]:
    """Return the keywords of a tuning call, from the options that `add_tune_options` added."""
    plain = {name: getattr(arguments, name) for name in ("trials", "model", "without", "dtype", "name")}
    return {**plain, **network_options(arguments), **job_options(arguments)}
