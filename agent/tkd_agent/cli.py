"""The `tkd-agent` command. Each subcommand imports what it needs, so that --help is instant."""

from __future__ import annotations

import logging
import os
import platform
import threading
from argparse import SUPPRESS, ArgumentTypeError, Namespace
from pathlib import Path
from typing import Optional, Sequence, Tuple

from tkd_core import options
from tkd_core.console import Parser, print_tuned, progress_line, run_command, stop_on_signals


def _serve(arguments: Namespace) -> None:
    from tkd_agent.service import Service

    logging.basicConfig(format="%(message)s", level=logging.WARNING if arguments.child else logging.INFO)
    with stop_on_signals() as stop:

        def follow_parent() -> None:
            os.read(0, 1)
            stop.set()

        if arguments.child:
            threading.Thread(target=follow_parent, daemon=True).start()
        Service(arguments.host, arguments.name, arguments.state.expanduser()).run(stop)


def _tune(arguments: Namespace) -> None:
    from tkd_agent.standalone import tune_alone

    with progress_line() as progress:
        result = tune_alone(
            arguments.network,
            arguments.out,
            trials=arguments.trials,
            model=arguments.model,
            without=arguments.without,
            progress=progress,
            **options.job_options(arguments),
        )
    print_tuned(result, arguments.out)


def _run(arguments: Namespace) -> None:
    from tkd_agent.running import run_library

    ms, outputs = run_library(arguments.folder, dict(arguments.input), arguments.seed, arguments.save)
    print(f"{ms:.3f} ms")
    for number, output in enumerate(outputs):
        print(f"output {number}: {output.dtype} {'x'.join(map(str, output.shape))}")


def _input(text: str) -> Tuple[str, Path]:
    name, _, path = text.partition("=")
    if not name or not path:
        raise ArgumentTypeError(f"{text!r} is not an input's name and a file, such as x=image.npy")
    return name, Path(path)


def main(argv: Optional[Sequence[str]] = None) -> int:
    parser = Parser(prog="tkd-agent", description="The board's side of TKD: it searches, measures and compiles.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    serve = commands.add_parser("serve", help="run a host's jobs")
    serve.add_argument("--host", required=True, metavar="ADDR", help="where `tkd serve` listens")
    serve.add_argument("--name", default=platform.node(), help="for `tkd tune --device` (default: the machine's)")
    serve.add_argument("--state", type=Path, default=Path("~/.cache/tkd-agent"), metavar="DIR", help="for work files")
    serve.add_argument("--child", action="store_true", help=SUPPRESS)  # quiet, and ends when standard input does
    serve.set_defaults(run=_serve)

    tune = commands.add_parser("tune", help="tune with one fixed student and no host")
    options.add_tune_options(tune)
    tune.set_defaults(run=_tune)

    run = commands.add_parser("run", help="run and time a tuned library")
    run.add_argument("folder", type=Path, metavar="DIR")
    run.add_argument(
        "--input", type=_input, action="append", default=[], metavar="x=FILE.npy", help="(default: seeded data)"
    )
    run.add_argument("--save", type=Path, metavar="FILE.npz", help="write the outputs, as arr_0, arr_1 and so on")
    options.add_seed(run)
    run.set_defaults(run=_run)
    return run_command(parser, argv)
