"""How clients and agents talk to a host. docs/protocol.md is its specification."""

from tkd_core.errors import InputError

VERSION = 2
DEFAULT_ADDRESS = "tcp://127.0.0.1:7470"


def full_address(address: str) -> str:
    """Return an address that a user typed in ZeroMQ's form, or raise InputError.

    ZeroMQ cannot listen on a name, and would wrap a port that is too high round to another.
    """
    port = address.rpartition(":")[2]
    if port.isdecimal() and (len(port) > 5 or int(port) > 65535) and not address.startswith("ipc://"):
        raise InputError(f"cannot use the address {address}: ports end at 65535; give one like {DEFAULT_ADDRESS}")
    return (address if "://" in address else f"tcp://{address}").replace("tcp://localhost:", "tcp://127.0.0.1:")
