"""A host and its agents as real processes, on loopback and with keys."""

from __future__ import annotations

import socket
import subprocess
import sys
from pathlib import Path
from typing import Dict, List, Mapping, Optional

from tkd_core.client import Client
from tkd_core.protocol.keys import KEYS_VERSION, Key, new_pair, write_secrets
from tkd_core.protocol.messages import Role
from tkd_host.serving import keyring
from waiting import wait_until

REPLAYER = Path(__file__).resolve().with_name("replayer.py")


def free_port() -> int:
    """Return a loopback port that nothing listens on just now."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        return int(server.getsockname()[1])


class Rig:
    """A rig starts named processes, and kills them all at its end. All that they print goes to `folder`/log."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.state, self.port = folder.resolve(), folder.resolve() / "host", free_port()
        self.address = f"tcp://127.0.0.1:{self.port}"
        self.processes: Dict[str, subprocess.Popen[bytes]] = {}
        self.key("client", "client")

    def __enter__(self) -> Rig:
        return self

    def __exit__(self, *_: object) -> None:
        for name in list(self.processes):
            self.kill(name)

    def key(self, name: str, role: Role = "board") -> Path:
        """Return the key file of this name, after making and allowing it if need be."""
        path = self.folder / f"{name}.key"
        if not path.exists():
            public, secret = new_pair()
            with keyring.editing(self.state) as ring:
                ring.allow(name, role, public)
            write_secrets(path, Key(KEYS_VERSION, name, public, secret, ring.public))
        return path

    def start(
        self,
        name: str,
        *arguments: object,
        environment: Optional[Mapping[str, str]] = None,
        python: object = sys.executable,
    ) -> None:
        """Start Python with these arguments, as the process of this name."""
        with (self.folder / "log").open("ab") as log:
            command = list(map(str, [python, *arguments]))
            self.processes[name] = subprocess.Popen(command, stdout=log, stderr=log, env=environment)

    def kill(self, name: str) -> None:
        """Kill the process of this name with SIGKILL, and wait for it."""
        with self.processes.pop(name) as process:
            process.kill()

    def start_host(self) -> None:
        """Start `tkd serve` as the process "host"."""
        self.start("host", "-m", "tkd_host", "serve", "--listen", self.address, "--state", self.state)

    def agent_options(self, name: str) -> List[object]:
        """Return the arguments of `tkd-agent` for the board of this name."""
        return ["serve", "--host", self.address, "--key", self.key(name), "--state", self.folder / name]

    def start_agent(self, name: str, *options: object, python: object = sys.executable) -> None:
        """Start a real agent as the board and the process of this name."""
        self.start(name, "-m", "tkd_agent", *self.agent_options(name), *options, python=python)

    def start_builder(self, name: str, slots: int = 1) -> None:
        """Start a real builder as the process of this name."""
        options = "--host", self.address, "--key", self.key(name, "builder"), "--state", self.folder / name
        self.start(name, "-m", "tkd_agent", "build", *options, "--slots", slots)

    def client(self) -> Client:
        """Wait until the host listens, and return a client of it."""

        def listens() -> bool:
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", self.port)) == 0

        wait_until(listens)
        return Client(self.address, self.key("client"))
