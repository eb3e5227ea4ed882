"""The host's own key pair, and the keys that it lets in."""

from __future__ import annotations

import re
from contextlib import contextmanager
from pathlib import Path
from typing import Dict, Iterator, Optional

from msgspec import Struct

from tkd_core.errors import InputError
from tkd_core.protocol.keys import KEYS_VERSION, Hex, Key, new_pair, read_secrets, write_secrets
from tkd_core.protocol.messages import Role
from tkd_core.system.files import make_writable_folder, sole_use

FILE = "keys.json"
HOST = "host"  # the name of its own key, which is a client's too


class Holder(Struct, frozen=True):
    """The host knows an allowed key by this name and role."""

    name: str
    role: Role


class Keyring(Struct):
    """This is the content of `keys.json`: the host's own key pair, and the holder of each allowed public key."""

    version: int
    public: Hex
    secret: Hex
    allowed: Dict[Hex, Holder] = {}

    @property
    def own_key(self) -> Key:
        """The host's own pair serves as a client's key too, for commands that can read its state."""
        return Key(KEYS_VERSION, HOST, self.public, self.secret, self.public)

    @property
    def by_name(self) -> Dict[str, str]:
        """This maps each allowed key's name, and the host's own, to its public half."""
        return {HOST: self.public, **{holder.name: public for public, holder in self.allowed.items()}}

    def holder(self, public: str) -> Optional[Holder]:
        """Return who holds a public key, or None if the key is not allowed."""
        return Holder(HOST, "client") if public == self.public else self.allowed.get(public)

    def allow(self, name: str, role: Role, public: str) -> None:
        """Allow a public key, unless it has another name or role, or the name has another key."""
        check_name(name)
        public = parse_public(public)
        if self.holder(public) not in (None, Holder(name, role)):
            raise InputError("that key is allowed under another name or role; revoke it, or make a new one")
        if any(holder.name == name and key != public for key, holder in self.allowed.items()):
            raise InputError(f"{name} has a key already; revoke it first, or choose another name")
        self.allowed[public] = Holder(name, role)

    def revoke(self, name: str) -> None:
        """Stop allowing the key of this name."""
        if name == HOST or name not in self.by_name:
            raise InputError(f"no key is named {name!r}; see `tkd keys list`, and check --state")
        del self.allowed[self.by_name[name]]


def check_name(name: str) -> None:
    """Raise InputError unless the text can name a key."""
    if name == HOST or not re.fullmatch(r"[0-9A-Za-z][0-9A-Za-z._-]{0,63}", name):
        raise InputError(f"{name!r} cannot name a key; use up to 64 letters, digits, dots and dashes, and not {HOST!r}")


def parse_public(text: str) -> str:
    """Return a public key that a user typed, in lower case, or raise InputError."""
    if not re.fullmatch("[0-9a-fA-F]{64}", text):
        raise InputError("a public key is 64 hexadecimal digits; copy it from what `tkd keys` printed")
    return text.lower()


def read_keyring(state: Path) -> Optional[Keyring]:
    """Return the keys in a host's state folder, or None if it has none."""
    try:
        (state / FILE).lstat()
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise InputError(
            f"cannot read {state / FILE}: {error.strerror}; run this as the host's user, or check --state"
        ) from None
    return read_secrets(state / FILE, Keyring)


@contextmanager
def editing(state: Path) -> Iterator[Keyring]:
    """Yield the keyring under a lock, and save it if the block succeeds. The first edit makes the host's own key."""
    make_writable_folder(state)
    with sole_use(state / "keys.lock", 10, "try again"):
        keyring = read_keyring(state) or Keyring(KEYS_VERSION, *new_pair())
        yield keyring
        write_secrets(state / FILE, keyring)
