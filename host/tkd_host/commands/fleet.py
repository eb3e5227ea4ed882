"""The commands that look after a running host: `status`, `cancel` and `keys`. None needs torch."""

from __future__ import annotations

import os
import re
import textwrap
import time
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Callable, Iterable, Sequence

from tkd_core.cli.console import Commands, add_commands, describe_progress
from tkd_core.errors import InputError
from tkd_core.protocol import DEFAULT_ADDRESS
from tkd_core.system.files import check_output_file, expand_home

if TYPE_CHECKING:
    from tkd_core.client import Client
    from tkd_core.protocol.messages import BoardStatus, HostStatus, JobStatus
    from tkd_host.serving.keyring import Keyring

_DEFAULT_STATE = Path("~/.local/state/tkd")
_LONGEST_NEWS = 60  # characters of a failure; --json has all of it


def _read_keyring(state: Path) -> Keyring | None:
    """The default folder need not exist, but one that the user named must."""
    from tkd_host.serving.keyring import read_keyring

    folder = expand_home(state)
    keyring = read_keyring(folder)
    if state != _DEFAULT_STATE and not os.path.isdir(folder):
        raise InputError(f"there is no folder {state}; check --state")
    return keyring


def _client(arguments: Namespace) -> Client:
    from tkd_core.client import Client

    keyring = None
    if arguments.state and not arguments.key:
        keyring = _read_keyring(arguments.state)
    elif not arguments.host and not arguments.key and os.path.isdir(os.path.expanduser(_DEFAULT_STATE)):
        keyring = _read_keyring(_DEFAULT_STATE)
    return Client(arguments.host or DEFAULT_ADDRESS, keyring.own_key if keyring else arguments.key, persist=False)


def _print_table(heading: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """A board chooses its own description, which must not steer the terminal."""
    cells = [["".join(c if c.isprintable() else "?" for c in str(cell)) for cell in row] for row in (heading, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells)]
    for row in cells:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def _age(submitted: float | None) -> str:
    if submitted is None:
        return "-"
    seconds = max(time.time() - submitted, 0)
    for unit, length in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= length:
            return f"{seconds // length:.0f} {unit}"
    return f"{seconds:.0f} s"


def _board_row(board: BoardStatus) -> Sequence[object]:
    celsius = board.conditions.celsius
    heat = "-" if celsius is None else f"{celsius:.0f} C"
    if board.conditions.throttled:
        heat += ", throttled"
    if not board.online:
        state = "offline"
    elif board.job:
        state = "working"
    else:
        state = "idle"
    return board.name, state, heat, board.spooled, board.kind


def _news(job: JobStatus) -> str:
    if job.progress:
        return describe_progress(job.progress)
    if job.outcome.tuned:
        return f"{job.outcome.tuned.latency_ms:.3g} ms"
    if job.outcome.failure:
        return textwrap.shorten(job.outcome.failure.message, _LONGEST_NEWS)
    return ""


def _job_row(job: JobStatus) -> Sequence[object]:
    what, boards = f"{job.spec.__struct_config__.tag} {' '.join(job.spec.names)}", ",".join(job.boards) or "-"
    return job.job, job.state, what, boards, job.records, job.owner or "-", _age(job.submitted), _news(job)


def _print_status(status: HostStatus) -> None:
    if status.trouble:
        print(f"{status.trouble}\n")
    _print_table(("BOARD", "STATE", "HEAT", "SPOOLED", "KIND"), map(_board_row, status.boards))
    print()
    _print_table(("JOB", "STATE", "WHAT", "BOARDS", "RECORDS", "OWNER", "AGE", ""), map(_job_row, status.jobs))
    print()
    devices = [(d.device.name, d.records, d.student or "shipped", d.device.platform or "-") for d in status.devices]
    _print_table(("DEVICE", "RECORDS", "STUDENT", "KIND"), devices)
    if status.builders:
        print()
        builders = [(b.name, f"{b.busy} of {b.slots}", b.tvm, ",".join(b.machines)) for b in status.builders]
        _print_table(("BUILDER", "BUSY", "TVM", "FOR"), builders)


def _status(arguments: Namespace) -> None:
    import msgspec

    with _client(arguments) as client:
        status = client.status()
    if arguments.json:
        print(msgspec.json.encode(status).decode())
    else:
        _print_status(status)


def _job_id(text: str) -> str:
    if not re.fullmatch("[0-9A-Za-z._-]{1,64}", text):
        raise ArgumentTypeError(f"{text!r} is not a job's id, as `tkd status` shows it")
    return text


def _cancel(arguments: Namespace) -> None:
    with _client(arguments) as client:
        job = _whole_id(client, arguments.job)
        print(f"job {job} is {client.cancel(job).state}")


def _whole_id(client: Client, start: str) -> str:
    """Return the id of the one open job that begins so, unless some job has just that id."""
    from tkd_core.protocol.messages import ENDED

    try:
        return client.job(start).job
    except InputError:
        jobs = [job.job for job in client.status().jobs if job.job.startswith(start) and job.state not in ENDED]
        if len(jobs) > 1:
            raise InputError(f"{len(jobs)} jobs have an id that begins with {start}; give more of it") from None
        if not jobs:
            raise
        return jobs[0]


def _create(arguments: Namespace) -> None:
    from tkd_core.protocol.keys import KEYS_VERSION, Key, new_pair, write_secrets
    from tkd_host.serving import keyring

    name, out, (public, secret) = arguments.name, arguments.out, new_pair()
    keyring.check_name(name)
    check_output_file(out)
    if os.path.exists(out):
        raise InputError(f"{out} exists, and may be a key that is in use; choose another --out")
    if arguments.host_key:
        write_secrets(out, Key(KEYS_VERSION, name, public, secret, keyring.parse_public(arguments.host_key)))
        print(f"the key is {out}; on the host, run: tkd keys allow {name} {public} --role {arguments.role}")
        return
    with keyring.editing(expand_home(arguments.state)) as ring:
        first = not ring.allowed
        ring.allow(name, arguments.role, public)
        write_secrets(out, Key(KEYS_VERSION, name, public, secret, ring.public))
    advice = "; restart a host that runs without keys" if first else ""
    print(f"the key is {out}, and the host allows it{advice}")


def _allow(arguments: Namespace) -> None:
    from tkd_host.serving import keyring

    with keyring.editing(expand_home(arguments.state)) as ring:
        ring.allow(arguments.name, arguments.role, arguments.public)
    print(f"the host allows {arguments.name} as a {arguments.role}")


def _revoke(arguments: Namespace) -> None:
    from tkd_host.serving import keyring

    if keyring.read_keyring(expand_home(arguments.state)) is None:
        raise InputError(f"there are no keys in {arguments.state}; check --state")
    with keyring.editing(expand_home(arguments.state)) as ring:
        ring.revoke(arguments.name)
    print(f"the host refuses {arguments.name} from its next message on, and cancels its open jobs")


def _list(arguments: Namespace) -> None:
    from tkd_host.serving import keyring

    rows = []
    if ring := _read_keyring(arguments.state):
        rows.append((keyring.HOST, "-", ring.public))
        rows += [(holder.name, holder.role, public) for public, holder in ring.allowed.items()]
    _print_table(("NAME", "ROLE", "PUBLIC KEY"), rows)


def add_state(parser: ArgumentParser) -> None:
    """Add the `--state` option, which names the host's folder."""
    parser.add_argument("--state", type=Path, default=_DEFAULT_STATE, metavar="DIR", help="the host's store and keys")


def _add_connection(parser: ArgumentParser) -> None:
    parser.add_argument("--host", metavar="ADDR", help=f"(default: {DEFAULT_ADDRESS})")
    parser.add_argument("--key", metavar="FILE", help="a client's, if the host has keys")
    parser.add_argument("--state", type=Path, metavar="DIR", help="the host's, to use its own key instead")


def add_fleet_commands(command: Commands) -> None:
    """Add `status`, `cancel` and `keys` to the `tkd` command."""
    status = command("status", _status, "show a host's boards, jobs and students", "--host tcp://127.0.0.1:7470")
    status.add_argument("--json", action="store_true")
    _add_connection(status)

    cancel = command("cancel", _cancel, "stop one of a host's jobs", "0c8e5f")
    cancel.add_argument("job", type=_job_id, metavar="JOB")
    _add_connection(cancel)

    add_action = add_commands(command("keys", _list, "say who may connect to a host", "list"), "ACTION")

    def action(name: str, run: Callable[[Namespace], None], purpose: str, example: str) -> ArgumentParser:
        parser = add_action(name, run, purpose, example)
        if name != "list":
            parser.add_argument("name", metavar="NAME")
        if name in ("create", "allow"):
            parser.add_argument("--role", required=True, choices=("board", "client", "builder"))
        add_state(parser)
        return parser

    create = action(
        "create",
        _create,
        "make a key for a board, a client or a builder, and allow it",
        "tx2 --role board --out tx2.key",
    )
    create.add_argument("--out", required=True, type=Path, metavar="FILE")
    create.add_argument("--host-key", metavar="PUBLIC", help="make it away from the host, whose public key this is")
    allow = action("allow", _allow, "allow a key that was made elsewhere", "tx2 PUBLIC --role board")
    allow.add_argument("public", metavar="PUBLIC")
    action("revoke", _revoke, "refuse a key, on open connections too", "tx2")
    action("list", _list, "show the host's public key, and those that it allows", "--state host")
