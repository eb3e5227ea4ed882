"""The `tkd` command. Each subcommand imports what it needs, so that --help is instant."""

from __future__ import annotations

import argparse
import logging
import os
import re
import sys
from argparse import Namespace
from typing import Any, Optional, Sequence

import tkd_host
from tkd_core.cli import options
from tkd_core.cli.console import Parser, add_commands, print_tuned, progress_line, run_command, stop_on_signals
from tkd_core.errors import InputError
from tkd_core.protocol import DEFAULT_ADDRESS
from tkd_core.system.files import expand_home
from tkd_host.commands import fleet


def _print_fields(result: Any, as_json: bool) -> None:
    import msgspec

    if as_json:
        print(msgspec.json.encode(result).decode())
        return
    for name, value in msgspec.structs.asdict(result).items():
        print(f"{name:14} {value:.3f}" if isinstance(value, float) else f"{name:14} {value}")


def _job_options(arguments: Namespace) -> dict[str, Any]:
    return {"host": arguments.host, "device": arguments.device, "key": arguments.key, **options.job_options(arguments)}


def _tune(arguments: Namespace) -> None:
    chosen = {**_job_options(arguments), **options.tune_options(arguments), "alone": arguments.alone}
    with progress_line() as progress:
        result = tkd_host.tune(arguments.network, arguments.out, progress=progress, **chosen)
    print_tuned(result, arguments.out)


def _compile(arguments: Namespace) -> None:
    """It needs TVM and no host, so the agent's Python does it. That would import from the current folder first."""
    python = os.environ.get("TKD_AGENT_PYTHON", sys.executable)
    code = "import sys; sys.path = [*filter(None, sys.path)]; import tkd_agent.cli as c; sys.exit(c.main(prog='tkd'))"
    try:
        os.execvp(python, [python, "-c", code, *arguments.words])
    except OSError as error:
        raise InputError(f"cannot start {python}: {error.strerror}; correct TKD_AGENT_PYTHON, or unset it") from None


def _adapt(arguments: Namespace) -> None:
    chosen = {name: getattr(arguments, name) for name in ("teacher", "replay", "ratio", "sampler", "transfer")}
    with progress_line() as progress:
        result = tkd_host.adapt(
            arguments.networks, arguments.out, progress=progress, **chosen, **_job_options(arguments)
        )
    how = "replayed" if result.replayed else "measured"
    print(f"{how} {result.trials} of {result.pool} programs, of {result.tasks} tasks; the student is {arguments.out}")
    if result.comparison:
        print(result.comparison.describe())
    print(f"{tkd_host.report(arguments.out)} shows what the filter chose")


def _report(arguments: Namespace) -> None:
    print(tkd_host.report(arguments.out))


def _records(arguments: Namespace) -> None:
    _print_fields(tkd_host.summarize(arguments.paths), arguments.json)


def _train(arguments: Namespace) -> None:
    names = "arch", "features", "teacher", "transfer", "prune", "cache", "seed"
    chosen = {name: getattr(arguments, name) for name in names}
    with progress_line() as progress:
        tkd_host.train(arguments.paths, arguments.out, progress=progress, **chosen)
    if os.environ.get("RANK", "0") == "0":  # under torchrun, one process speaks for all
        print(f"the {'student' if arguments.teacher else 'teacher'} is {arguments.out}")


def _export(arguments: Namespace) -> None:
    tkd_host.export(arguments.model, arguments.out)
    print(f"the bundle is {arguments.out}")


def _score(arguments: Namespace) -> None:
    for score in tkd_host.score(arguments.model, arguments.paths):
        print(f"{score:.6f}")


def _eval(arguments: Namespace) -> None:
    chosen = {name: getattr(arguments, name) for name in ("split", "features", "prune", "cache", "seed")}
    with progress_line() as progress:
        figures = tkd_host.evaluate(arguments.model, arguments.paths, progress=progress, **chosen)
    _print_fields(figures, arguments.json)
    if figures.seen_tasks:
        seen = f"{figures.seen_tasks} of these {figures.tasks} tasks"
        print(f"note: the model was trained on {seen}, so expect less on new ones", file=sys.stderr)


def _serve(arguments: Namespace) -> None:
    from tkd_core.system.systemd import Notifier
    from tkd_host.serving.server import Host

    tkd_host.require_torch()
    logging.basicConfig(format="%(message)s", level=logging.INFO)
    with stop_on_signals() as stop:
        notifier, host = Notifier(), Host(arguments.listen, expand_home(arguments.state))
        print(f"listening on {host.address}", flush=True)
        notifier.ready()
        host.run(stop, notifier)
        notifier.stopping()


def _add_host(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--host", metavar="ADDR", help="a running `tkd serve` (default: a private host and agent)")
    parser.add_argument("--device", metavar="NAME", help="one of that host's boards, which stands for its kind")
    parser.add_argument("--key", metavar="FILE", help="a client's, from `tkd keys create`, if that host has keys")


def _add_paths(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", nargs="+", metavar="[NAME=]PATH", help="a log or a folder of them, plain or gzipped")


def _add_training(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--features", metavar="F", help="tiles or steps (default: steps for the papers' architectures)")
    add(
        "--prune",
        action="store_const",
        const=0.45,
        default=0.0,
        help="leave out 45%% of the records, mostly alike ones",
    )
    add("--prune-share", dest="prune", type=float, default=0.0, metavar="S", help="the same, with another share")
    add("--cache", metavar="DIR", help="keep the logs' features there, for later runs")
    options.add_seed(parser)


def _gives_prune_a_share(word: str, after: str) -> bool:
    is_share = re.fullmatch(r"\d*\.?\d+%?", after) and not os.path.exists(after)
    return word.startswith("--prune=") or (word == "--prune" and bool(is_share))


class _Parser(Parser):
    """This parser knows the remedy for two slips that argparse would only call invalid."""

    def parse_args(self, args: Any = None, namespace: Any = None) -> Any:
        """Parse the words, after looking for those slips."""
        words = list(args or ())
        if words and words[0] in ("run", "doctor"):
            raise InputError(f"{words[0]} is the agent's command; use `tkd-agent {words[0]}`")
        if words and words[0] in ("train", "eval") and any(map(_gives_prune_a_share, words, [*words[1:], ""])):
            raise InputError("--prune takes no share; give one from 0 to 1 with --prune-share")
        self.set_defaults(words=words)
        return super().parse_args(args, namespace)


def _parser() -> Parser:
    parser = _Parser(prog="tkd", description="Tune ONNX models with TVM in minutes, with a distilled cost model.")
    parser.epilog = "To run a tuned library: tkd-agent run DIR"
    command = add_commands(parser)

    tune = command(
        "tune", _tune, "turn an ONNX model into a checked, fast library", "model.onnx --out out --minutes 10"
    )
    options.add_tune_options(tune)
    _add_host(tune)
    tune.add_argument("--alone", action="store_true", help="no other board of that kind takes part")
    options.add_compile_command(command, _compile)

    adapt = command(
        "adapt", _adapt, "make a student for a device, from a few measurements on it", "model.onnx --out board.onnx"
    )
    adapt.add_argument("networks", nargs="*", metavar="MODEL.onnx", help="(default: the built-in training workloads)")
    adapt.add_argument("--out", required=True, metavar="FILE.onnx")
    adapt.add_argument("--teacher", metavar="FILE", help="(default: the shipped teacher)")
    adapt.add_argument("--replay", nargs="+", metavar="[NAME=]PATH", help="recorded logs, in the place of a device")
    adapt.add_argument("--ratio", type=float, default=0.09, help="the share of the pool to measure (default: 0.09)")
    adapt.add_argument("--sampler", default="tkd", metavar="S", help="tkd (the default), rdu or random")
    adapt.add_argument(
        "--transfer",
        default="distill",
        metavar="T",
        help="distill (the default), finetune, scratch, continual, moses or multitask",
    )
    options.add_job_options(adapt, "no limit")
    _add_host(adapt)

    report = command("report", _report, "write a finished job's report again, and print its path", "out")
    report.add_argument("out", metavar="DIR", help="the --out of `tkd tune` or `tkd adapt`")

    records = command("records", _records, "count what tuning logs hold", "out/records.json")
    _add_paths(records)
    records.add_argument("--json", action="store_true")

    train = command(
        "train", _train, "train a teacher on tuning logs, or distil a student", "k80=logs/k80 --out teacher.safetensors"
    )
    _add_paths(train)
    train.add_argument("--out", required=True, metavar="FILE", help="safetensors, or a bundle if it ends in .onnx")
    train.add_argument(
        "--arch", metavar="A", help="tiles (the default), tkd for the paper's model, tlp, mamba or bilstm"
    )
    train.add_argument("--teacher", metavar="FILE", help="distil this teacher's student")
    train.add_argument("--transfer", metavar="T", help="multitask gives each device a head, and keeps the last one's")
    _add_training(train)

    export = command("export", _export, "write a model as an ONNX bundle", "teacher.safetensors --out teacher.onnx")
    export.add_argument("model", metavar="FILE")
    export.add_argument("--out", required=True, metavar="FILE.onnx")

    score = command("score", _score, "print a score for each record; higher is faster", "board.onnx out/records.json")
    score.add_argument("model", metavar="FILE")
    _add_paths(score)

    evaluate = command("eval", _eval, "say how well a model ranks measured programs", "board.onnx out/records.json")
    evaluate.add_argument("model", metavar="FILE", help="or, with --split, an architecture such as tiles")
    _add_paths(evaluate)
    evaluate.add_argument("--json", action="store_true")
    evaluate.add_argument(
        "--split", metavar="S", help="train anew on a part, and judge on the rest: within_task, by_task or by_target"
    )
    _add_training(evaluate)

    serve = command("serve", _serve, "run a host for agents and clients", "--state host")
    serve.add_argument(
        "--listen",
        default=DEFAULT_ADDRESS,
        metavar="ADDR",
        help="beyond this machine only with keys (default: %(default)s)",
    )
    fleet.add_state(serve)
    options.add_config(serve)
    fleet.add_fleet_commands(command)
    return parser


def main(argv: Optional[Sequence[str]] = None) -> int:
    """Run the `tkd` command, and return its exit code."""
    return run_command(_parser(), argv)
