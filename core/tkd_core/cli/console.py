"""What `tkd` and `tkd-agent` share: one-line errors, exit codes, signals and the progress line."""

from __future__ import annotations

import argparse
import io
import os
import signal
import sys
import threading
import time
from contextlib import contextmanager
from typing import TYPE_CHECKING, Callable, Iterator, NoReturn, Optional, Sequence

from tkd_core.cli.config import read_config
from tkd_core.cli.options import add_config
from tkd_core.errors import InputError, Interrupted, TkdError

if TYPE_CHECKING:
    from tkd_core.jobs.results import CompileResult
    from tkd_core.jobs.specs import Progress, TuneResult

_LOG_SECONDS = 10  # between two lines of one phase, when standard error is not a terminal
_CHECKS = {
    "native": "the library has run here",
    "qemu": "the library has run under qemu",
    "stand-in": "the library has not run, but a stand-in with the same schedules has",
    "none": "the library is UNCHECKED, since this machine has no GPU or OpenCL driver that can run a stand-in",
}


class Parser(argparse.ArgumentParser):
    """An argument parser whose complaints are one line, like every other error."""

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}; see `{self.prog} --help`")


Commands = Callable[[str, Callable[[argparse.Namespace], None], str, str], argparse.ArgumentParser]


def add_commands(parser: argparse.ArgumentParser, metavar: str = "COMMAND") -> Commands:
    """Returns what adds one: from its name, its function, its purpose, and the arguments of an example."""
    commands = parser.add_subparsers(required=True, metavar=metavar)

    def add(
        name: str, run: Callable[[argparse.Namespace], None], purpose: str, example: str
    ) -> argparse.ArgumentParser:
        command = commands.add_parser(
            name, help=purpose, description=purpose, formatter_class=argparse.RawDescriptionHelpFormatter
        )
        command.epilog = f"example:\n  {command.prog} {example}"
        command.set_defaults(run=run)
        return command

    return add


def _parse_with_config(parser: Parser, argv: Optional[Sequence[str]]) -> argparse.Namespace:
    """The file's options go first, so that the command line's win."""
    words = list(sys.argv[1:] if argv is None else argv)
    finder = Parser(prog=parser.prog, add_help=False, allow_abbrev=False)
    add_config(finder)
    path = finder.parse_known_args(words)[0].config
    if path is None:
        return parser.parse_args(words)
    options = read_config(path)
    try:
        return parser.parse_args([*words[:1], *options, *words[1:]])
    except InputError as error:
        raise InputError(f"in {path} or the command, {error}") from None


def run_command(parser: Parser, argv: Optional[Sequence[str]]) -> int:
    """Each subcommand sets `run`, a function of the parsed arguments."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a result may name a file that the locale cannot spell
    usual = signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it saves what Ctrl-C does
    try:
        arguments = _parse_with_config(parser, argv)
        arguments.run(arguments)
        sys.stdout.flush()
    except TkdError as error:
        print(f"{parser.prog}: {' '.join(str(error).splitlines())}", file=sys.stderr)
        return error.exit_code
    except KeyboardInterrupt:
        print(f"{parser.prog}: interrupted", file=sys.stderr)
        return Interrupted.exit_code
    except BrokenPipeError:  # as in `tkd score | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    finally:
        signal.signal(signal.SIGTERM, usual)
    return 0


@contextmanager
def stop_on_signals() -> Iterator[threading.Event]:
    """The first Ctrl-C sets the event, so that the work can save what it has. The second acts as usual."""
    stop = threading.Event()
    on_main_thread = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if on_main_thread else ()
    usual = {number: signal.getsignal(number) for number in numbers}

    def restore() -> None:
        for number, handler in usual.items():
            signal.signal(number, handler)

    def ask_to_stop(*_: object) -> None:
        restore()
        # A handler runs between two lines of the main thread, which may hold the event's lock.
        threading.Thread(target=stop.set).start()

    for number in numbers:
        signal.signal(number, ask_to_stop)
    try:
        yield stop
    finally:
        restore()


def describe_progress(progress: Progress) -> str:
    """Returns the text of the progress line."""
    parts = [progress.phase]
    if progress.trials:
        parts.append(f"{progress.trials} trials")
    if progress.latency_ms is not None:
        parts.append(f"about {progress.latency_ms:.3g} ms")
    if progress.seconds_left is not None:
        parts.append("{}:{:02} left".format(*divmod(max(round(progress.seconds_left), 0), 60)))
    return ", ".join(parts)


@contextmanager
def progress_line() -> Iterator[Callable[[Progress], None]]:
    """Gives a function that shows progress: one line that a terminal rewrites, or a line now and then in a log."""
    from tqdm import tqdm

    phase, printed = "", 0.0
    with tqdm(bar_format="[{elapsed}] {desc}", leave=False, disable=None) as line:

        def show(progress: Progress) -> None:
            nonlocal phase, printed
            if progress.notice:
                line.write(f"note: {progress.notice}", file=sys.stderr)
            elif not line.disable:
                line.set_description_str(describe_progress(progress))
            elif progress.phase != phase or time.monotonic() > printed + _LOG_SECONDS:
                phase, printed = progress.phase, time.monotonic()
                print(describe_progress(progress), file=sys.stderr, flush=True)

        yield show


def _compared(ms: float, other_ms: float) -> str:
    return f"{other_ms / ms:.2f}x faster" if ms <= other_ms else f"{ms / other_ms:.2f}x slower"


def print_tuned(result: TuneResult, folder: object) -> None:
    """Prints a tuning job's latency beside the others', and says where its files are."""
    from tkd_core.hardware.device import kind_of  # with msgspec, which --help would wait for

    shipped, on_gpu = "tuned" if result.tasks_tuned else "shipped", kind_of(result.target) == "gpu"
    reference = "ORT on the CPU" if on_gpu and "CUDA" not in result.onnxruntime_provider else "ONNX Runtime"
    print(f"{shipped:14}{result.latency_ms:9.3f} ms")
    others = {"untuned": result.untuned_ms, reference: result.onnxruntime_ms, "TensorRT": result.tensorrt_ms}
    for name, ms in others.items():
        if ms:
            print(f"{name:14}{ms:9.3f} ms   {shipped} is {_compared(result.latency_ms, ms)}")
    print(
        f"{result.trials} trials in {result.seconds:.0f} s; {result.tasks_tuned} of {result.tasks} tasks tuned; "
        f"largest difference from ONNX Runtime {result.max_abs_error:.2g}"
    )
    if result.library in (None, "model.so"):
        how = "on tvm.cuda()" if on_gpu else f"with TVM_NUM_THREADS={result.threads}"
        print(f"{folder}/model.so is built for {result.target}; run it {how}")
    else:
        print(f"{folder}/{result.library} is built for {result.target}; TVM loads it as model.so")
    print(f"{folder}/report.html shows where the time goes")


def print_compiled(result: CompileResult, folder: object) -> None:
    """Prints what became of a compiling job's records, how its library was checked, and where that is."""
    if result.records_used or result.records_ignored:
        print(f"{result.records_used} records are used")
    for cause, count in result.records_ignored.items():
        print(f"{count} are ignored: they {cause}")
    checked = f"{result.tasks_tuned} of {result.tasks} tasks have TKD's schedules; {_CHECKS[result.check]}"
    if result.max_abs_error is not None:
        checked += f", and differs from ONNX Runtime by at most {result.max_abs_error:.2g}"
    print(checked)
    system = f", with glibc {result.glibc} or later" if result.glibc else ""
    print(f"{folder}/{result.library} is built for {result.target}{system}")
