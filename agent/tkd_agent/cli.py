"""The `tkd-agent` command. Each subcommand imports what it needs, so that --help is instant."""

from __future__ import annotations

import logging
import os
import platform
import re
import threading
from argparse import SUPPRESS, ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Optional, Sequence, Tuple

from tkd_core.cli import options
from tkd_core.cli.console import (
    Parser,
    add_commands,
    print_compiled,
    print_tuned,
    progress_line,
    run_command,
    stop_on_signals,
)
from tkd_core.errors import InputError, TkdError
from tkd_core.system.files import expand_home

if TYPE_CHECKING:
    from tkd_core.protocol.keys import Key


def _settings(arguments: Namespace) -> Tuple[str, Optional[Key], Path]:
    from tkd_core.protocol.keys import read_key

    key = read_key(arguments.key) if arguments.key else None
    name = arguments.name or (key.name if key else platform.node())
    if not 0 < len(name) < 256 or not name.isprintable():
        raise InputError(f"{name!r} cannot name a board; give --name up to 255 printable characters")
    return name, key, expand_home(arguments.state)


def _serve(arguments: Namespace) -> None:
    from tkd_agent.service.service import Service
    from tkd_core.system.systemd import Notifier

    logging.basicConfig(format="%(message)s", level=logging.ERROR if arguments.child else logging.INFO)
    name, key, state = _settings(arguments)
    manner = {"private": arguments.child, "may_borrow": arguments.builds == "host"}
    service = Service(arguments.host, name, state, key, stall_minutes=arguments.stall_minutes, **manner)
    with stop_on_signals() as stop:

        def follow_parent() -> None:
            os.read(0, 1)
            stop.set()

        if arguments.child:
            threading.Thread(target=follow_parent, daemon=True).start()
        service.run(stop, None if arguments.child else Notifier())


def _build(arguments: Namespace) -> None:
    from tkd_agent.remote.builder import BuilderService
    from tkd_core.system.systemd import Notifier

    logging.basicConfig(format="%(message)s", level=logging.INFO)
    name, key, state = _settings(arguments)
    service = BuilderService(arguments.host, name, state, key, arguments.slots)
    with stop_on_signals() as stop:
        service.run(stop, Notifier())


def _doctor(arguments: Namespace) -> None:
    from tkd_agent.hardware.doctor import FAILED, Doctor

    settings = arguments.host, arguments.key, arguments.name, expand_home(arguments.state)
    doctor = Doctor(*settings, arguments.target, may_borrow=arguments.builds == "host")
    failed = []
    with progress_line() as progress:
        for finding in doctor.examine(arguments.full, progress):
            print(f"{finding.verdict:9}{finding.subject:12}{finding.text}", flush=True)
            if finding.verdict == FAILED:
                failed.append(finding.subject)
    if failed:
        raise TkdError(f"the board is not ready: see {', '.join(failed)}")


def _tune(arguments: Namespace) -> None:
    from tkd_agent.jobs.standalone import tune_alone

    with progress_line() as progress:
        result = tune_alone(arguments.network, arguments.out, progress=progress, **options.tune_options(arguments))
    print_tuned(result, arguments.out)


def _compile(arguments: Namespace) -> None:
    from tkd_agent.compile.job import compile_model

    with progress_line() as progress:
        result = compile_model(
            arguments.network, arguments.out, progress=progress, **options.compile_options(arguments)
        )
    print_compiled(result, arguments.out)


def _simplify(arguments: Namespace) -> None:
    from tkd_agent.jobs.simplifying import write_simplified_model

    given = {"shapes": dict(arguments.shape), "seed": arguments.seed, **options.network_options(arguments)}
    if notice := write_simplified_model(arguments.network, expand_home(arguments.out), **given):
        print(notice)
    print(f"{arguments.out} gives the model's outputs, at opset 16 and with inputs of fixed shapes")


def _run(arguments: Namespace) -> None:
    from tkd_agent.running import run_library

    ms, outputs = run_library(arguments.folder, dict(arguments.input), arguments.seed, arguments.save)
    print(f"{ms:.3f} ms")
    for number, output in enumerate(outputs):
        print(f"output {number}: {output.dtype} {'x'.join(map(str, output.shape))}")


def _profile(arguments: Namespace) -> None:
    from tkd_agent.running import profile_kernels
    from tkd_core.report.kernels import as_json, as_table

    profile = profile_kernels(arguments.folder, dict(arguments.input), arguments.seed)
    print(as_json(profile) if arguments.json else as_table(profile))


def _minutes(text: str) -> float:
    if not re.fullmatch(r"[0-9]{1,6}(\.[0-9]+)?", text) or not float(text):
        raise ArgumentTypeError(f"{text!r} is not a number of minutes above 0")
    return float(text)


def _slots(text: str) -> int:
    if not re.fullmatch("[1-9][0-9]{0,2}", text):
        raise ArgumentTypeError(f"{text!r} is not a whole number from 1 to 999")
    return int(text)


def _add_service_options(parser: ArgumentParser, needs_host: bool, state: str = "~/.cache/tkd-agent") -> None:
    add = parser.add_argument
    add("--host", required=needs_host, metavar="ADDR", help="where `tkd serve` listens")
    add("--key", metavar="FILE", help="from `tkd keys create`, if the host has keys")
    add("--name", help="for `tkd tune --device` (default: the key's, or else the machine's)")
    add("--state", type=Path, default=Path(state), metavar="DIR", help="for the spool and work files")
    options.add_config(parser)


def _add_board_options(parser: ArgumentParser, needs_host: bool) -> None:
    _add_service_options(parser, needs_host)
    add = parser.add_argument
    add("--builds", choices=("host", "here"), default="host", help="here: never run code from the host's builders")
    # The default is longer than the time limit of any one step of a job.
    add("--stall-minutes", type=_minutes, default=65, metavar="M", help="of no progress, for systemd's watchdog")


def _parser(prog: str = "tkd-agent") -> Parser:
    parser = Parser(prog=prog, description="The board's side of TKD: it searches, measures and compiles.")
    command = add_commands(parser)

    serve = command("serve", _serve, "run a host's jobs", "--host tcp://127.0.0.1:7470 --name board")
    _add_board_options(serve, needs_host=True)
    serve.add_argument("--child", action="store_true", help=SUPPRESS)  # quiet, and ends when standard input does

    build = command("build", _build, "build kernels for a host's boards", "--host tcp://127.0.0.1:7470")
    _add_service_options(build, needs_host=True, state="~/.cache/tkd-builder")
    build.add_argument("--slots", type=_slots, metavar="N", help="builds at once (default: one for each core)")

    doctor = command("doctor", _doctor, "check this board, and say how to mend it", "--full")
    _add_board_options(doctor, needs_host=False)
    doctor.add_argument("--target", help="cpu, cuda or opencl (default: cuda on a Jetson)")
    doctor.add_argument("--full", action="store_true", help="also tune a tiny network, and check its outputs")

    tune = command("tune", _tune, "tune with one fixed student and no host", "model.onnx --out out --minutes 10")
    options.add_tune_options(tune)
    options.add_compile_command(command, _compile)

    simplify = command("simplify", _simplify, "rewrite a model for an old ONNX Runtime", "new.onnx --out old.onnx")
    simplify.add_argument("network", metavar="MODEL.onnx")
    simplify.add_argument("--out", type=Path, required=True, metavar="FILE.onnx", help="for the simplified model")
    options.add_shape(simplify)
    options.add_network_options(simplify)
    options.add_seed(simplify)

    run = command("run", _run, "run and time a tuned library", "out --input x=image.npy --save outputs.npz")
    run.add_argument("folder", type=Path, metavar="DIR")
    options.add_input(run, "repeats (default: seeded data)")
    run.add_argument("--save", type=Path, metavar="FILE.npz", help="write the outputs, as arr_0, arr_1 and so on")
    options.add_seed(run)

    profile = command("profile", _profile, "time each kernel of a tuned library, inside its network", "out --json")
    profile.add_argument("folder", type=Path, metavar="DIR")
    profile.add_argument("--json", action="store_true", help="print JSON, with the kernels in the order that they run")
    options.add_input(profile, "repeats (default: seeded data)")
    options.add_seed(profile)
    return parser


def main(argv: Optional[Sequence[str]] = None, prog: str = "tkd-agent") -> int:
    """Runs the `tkd-agent` command, and returns its exit code. `tkd compile` runs it under its own name."""
    return run_command(_parser(prog), argv)
