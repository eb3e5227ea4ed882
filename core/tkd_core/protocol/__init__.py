"""How clients and agents talk to a host. docs/protocol.md is its specification."""

VERSION = 2
DEFAULT_ADDRESS = "tcp://127.0.0.1:7470"


def full_address(address: str) -> str:
    return address if "://" in address else f"tcp://{address}"
