"""The commands that look after a running host: `status`, `cancel` and `keys`. None needs torch."""

from __future__ import annotations

import re
import textwrap
import time
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Callable, Iterable, Sequence

from tkd_core.cli.console import Commands, add_commands, describe_progress
from tkd_core.errors import InputError
from tkd_core.protocol import DEFAULT_ADDRESS
from tkd_core.system.files import check_output_file

if TYPE_CHECKING:
    from tkd_core.client import Client, HostStatus

_DEFAULT_STATE = Path("~/.local/state/tkd")
_LONGEST_NEWS = 60  # characters of a failure; --json has all of it


def _check_state(state: Path | None) -> None:
    if state and state != _DEFAULT_STATE and not state.expanduser().is_dir():
        raise InputError(f"there is no folder {state}; check --state")


def _client(arguments: Namespace) -> Client:
    from tkd_core.client import Client
    from tkd_host.serving.keyring import read_keyring

    asked = arguments.state or (None if arguments.host else _DEFAULT_STATE)
    _check_state(arguments.state)
    keyring = read_keyring(asked.expanduser()) if asked and not arguments.key else None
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


def _print_status(status: HostStatus) -> None:
    if status.trouble:
        print(f"{status.trouble}\n")
    boards = []
    for board in status.boards:
        celsius, throttled = board.conditions.celsius, board.conditions.throttled
        heat = ("-" if celsius is None else f"{celsius:.0f} C") + ", throttled" * throttled
        state = "offline" if not board.online else "working" if board.job else "idle"
        boards.append((board.name, state, heat, board.spooled, board.kind))
    _print_table(("BOARD", "STATE", "HEAT", "SPOOLED", "KIND"), boards)
    jobs = []
    for job in status.jobs:
        tuned, failure = job.outcome.tuned, job.outcome.failure
        news = (
            f"{tuned.latency_ms:.3g} ms"
            if tuned
            else textwrap.shorten(failure.message, _LONGEST_NEWS)
            if failure
            else ""
        )
        what = f"{job.spec.__struct_config__.tag} {' '.join(job.spec.names)}"
        news = describe_progress(job.progress) if job.progress else news
        facts = ",".join(job.boards) or "-", job.records, job.owner or "-", _age(job.submitted)
        jobs.append((job.job, job.state, what, *facts, news))
    print()
    _print_table(("JOB", "STATE", "WHAT", "BOARDS", "RECORDS", "OWNER", "AGE", ""), jobs)
    print()
    devices = [(d.device.name, d.records, d.student or "shipped", d.device.platform or "-") for d in status.devices]
    _print_table(("DEVICE", "RECORDS", "STUDENT", "KIND"), devices)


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
    """Of the one open job whose id begins so, unless some job has just that id."""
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
    if out.exists():
        raise InputError(f"{out} exists, and may be a key that is in use; choose another --out")
    if arguments.host_key:
        write_secrets(out, Key(KEYS_VERSION, name, public, secret, keyring.parse_public(arguments.host_key)))
        print(f"the key is {out}; on the host, run: tkd keys allow {name} {public} --role {arguments.role}")
        return
    with keyring.editing(arguments.state.expanduser()) as ring:
        first = not ring.allowed
        ring.allow(name, arguments.role, public)
        write_secrets(out, Key(KEYS_VERSION, name, public, secret, ring.public))
    print(f"the key is {out}, and the host allows it{'; restart a host that runs without keys' * first}")


def _allow(arguments: Namespace) -> None:
    from tkd_host.serving import keyring

    with keyring.editing(arguments.state.expanduser()) as ring:
        ring.allow(arguments.name, arguments.role, arguments.public)
    print(f"the host allows {arguments.name} as a {arguments.role}")


def _revoke(arguments: Namespace) -> None:
    from tkd_host.serving import keyring

    if keyring.read_keyring(arguments.state.expanduser()) is None:
        raise InputError(f"there are no keys in {arguments.state}; check --state")
    with keyring.editing(arguments.state.expanduser()) as ring:
        ring.revoke(arguments.name)
    print(f"the host refuses {arguments.name} from its next message on")


def _list(arguments: Namespace) -> None:
    from tkd_host.serving import keyring

    _check_state(arguments.state)
    ring = keyring.read_keyring(arguments.state.expanduser())
    rows = (
        [(keyring.HOST, "-", ring.public), *((h.name, h.role, key) for key, h in ring.allowed.items())] if ring else []
    )
    _print_table(("NAME", "ROLE", "PUBLIC KEY"), rows)


def add_state(parser: ArgumentParser) -> None:
    parser.add_argument("--state", type=Path, default=_DEFAULT_STATE, metavar="DIR", help="the host's store and keys")


def _add_connection(parser: ArgumentParser) -> None:
    parser.add_argument("--host", metavar="ADDR", help=f"(default: {DEFAULT_ADDRESS})")
    parser.add_argument("--key", metavar="FILE", help="a client's, if the host has keys")
    parser.add_argument("--state", type=Path, metavar="DIR", help="the host's, to use its own key instead")


def add_fleet_commands(command: Commands) -> None:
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
            parser.add_argument("--role", required=True, choices=("board", "client"))
        add_state(parser)
        return parser

    create = action(
        "create", _create, "make a key for a board or a client, and allow it", "tx2 --role board --out tx2.key"
    )
    create.add_argument("--out", required=True, type=Path, metavar="FILE")
    create.add_argument("--host-key", metavar="PUBLIC", help="make it away from the host, whose public key this is")
    allow = action("allow", _allow, "allow a key that was made elsewhere", "tx2 PUBLIC --role board")
    allow.add_argument("public", metavar="PUBLIC")
    action("revoke", _revoke, "refuse a key, on open connections too", "tx2")
    action("list", _list, "show the host's public key, and those that it allows", "--state host")
