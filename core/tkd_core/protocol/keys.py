"""The key file of a board or a client: its own CURVE key pair, and its host's public key."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Tuple, Type, TypeVar

import msgspec
import zmq
from msgspec import Struct
from zmq.utils import z85

from tkd_core.errors import InputError, check_version
from tkd_core.protocol.messages import Digest, Name
from tkd_core.system.files import PathLike, expand_home, read_file, write_file
from tkd_core.system.limits import SMALL_FILE_BYTES

KEYS_VERSION = 1

Hex = Digest  # a key is 32 bytes too. Z85 would need quoting in a shell
Content = TypeVar("Content", bound=Struct)


class Key(Struct, frozen=True):
    """This is the content of a key file. `host` is the public key of the host that it was made for."""

    version: int
    name: Name
    public: Hex
    secret: Hex
    host: Hex


class _Versioned(Struct):
    version: int


def new_pair() -> Tuple[str, str]:
    """Return a new public key and its secret, in hexadecimal."""
    public, secret = zmq.curve_keypair()
    return z85.decode(public).hex(), z85.decode(secret).hex()


def read_key(path: PathLike) -> Key:
    """Read a key file, and check that its two halves belong together."""
    key = read_secrets(expand_home(path), Key)
    if z85.decode(zmq.curve_public(z85.encode(bytes.fromhex(key.secret)))).hex() != key.public:
        raise InputError(f"the two halves of the key in {path} do not match; make another with `tkd keys create`")
    return key


def read_secrets(path: Path, kind: Type[Content]) -> Content:
    """Read a file that `write_secrets` wrote, or raise InputError."""
    content = read_file(path, SMALL_FILE_BYTES)
    try:
        check_version(str(path), msgspec.json.decode(content, type=_Versioned).version, KEYS_VERSION)
        return msgspec.json.decode(content, type=kind)
    except (msgspec.DecodeError, RecursionError, UnicodeError):
        raise InputError(
            f"{path} is not such a key file as `tkd keys` writes; copy it again, or make another"
        ) from None


def write_secrets(path: Path, content: Struct) -> None:
    """Write JSON that only its owner may read, so that it outlasts a power cut."""
    write_file(path, msgspec.json.format(msgspec.json.encode(content)) + b"\n", durable=True, mode=0o600)
    if os.geteuid() == 0:  # or a service could not read what sudo wrote in its folder
        folder = path.parent.stat()
        os.chown(path, folder.st_uid, folder.st_gid)
