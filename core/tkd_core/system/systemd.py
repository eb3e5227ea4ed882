"""A service's side of systemd's notify socket. Without systemd it does nothing."""

from __future__ import annotations

import math
import os
import socket
import time
from contextlib import suppress


class Notifier:
    """A notifier tells systemd how the service is doing. A process makes only one, before it starts any child."""

    def __init__(self) -> None:
        # Taken out of the environment, so that no child speaks for the service.
        address, period, pid = (os.environ.pop(name, "") for name in ("NOTIFY_SOCKET", "WATCHDOG_USEC", "WATCHDOG_PID"))
        self._address = "\0" + address[1:] if address.startswith("@") else address
        watched = period.isdigit() and pid in ("", str(os.getpid()))
        self._period = int(period) / 1e6 / 4 if watched else math.inf
        self._fed, self._status = time.monotonic(), ""

    def ready(self) -> None:
        """Say that the service has started."""
        self._send("READY=1")

    def stopping(self) -> None:
        """Say that the service is ending of its own accord."""
        self._send("STOPPING=1")

    def alive(self) -> None:
        """Feed the watchdog. It may be called often, and sends only four messages in each of the watchdog's periods."""
        if time.monotonic() >= self._fed + self._period:
            self._fed = time.monotonic()
            self._send("WATCHDOG=1")

    def status(self, text: str) -> None:
        """Set the line that `systemctl status` shows."""
        if text != self._status:
            self._status = text
            self._send(f"STATUS={' '.join(text.split())}")

    def _send(self, line: str) -> None:
        if self._address:
            with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
                sender.sendto(line.encode(errors="replace"), socket.MSG_DONTWAIT, self._address)
