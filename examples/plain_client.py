"""Tunes a model on a TKD host with nothing but pyzmq, as a client in any language would. See docs/protocol.md.

python examples/plain_client.py tcp://127.0.0.1:7470 model.onnx model.so --trials 64 [--key client.key]
"""

from __future__ import annotations

import argparse
import hashlib
import itertools
import json
import time
import uuid
from pathlib import Path
from typing import Any, Dict, List, Optional, Tuple

import zmq

CHUNK = 1 << 20


class Host:
    def __init__(self, address: str, key: Optional[Path]) -> None:
        self.socket: zmq.Socket = zmq.Context.instance().socket(zmq.DEALER)
        self.ids = itertools.count(1)
        self.socket.setsockopt(zmq.LINGER, 0)
        if key:
            keys = json.loads(key.read_text())
            self.socket.setsockopt(zmq.CURVE_PUBLICKEY, bytes.fromhex(keys["public"]))
            self.socket.setsockopt(zmq.CURVE_SECRETKEY, bytes.fromhex(keys["secret"]))
            self.socket.setsockopt(zmq.CURVE_SERVERKEY, bytes.fromhex(keys["host"]))
        self.socket.connect(address)

    def ask(self, request: Dict[str, Any], *data: bytes) -> Tuple[Dict[str, Any], List[bytes]]:
        """Any request may be sent again, so silence and `busy` are met by asking once more."""
        number = next(self.ids)
        for _ in range(6):
            self.socket.send_multipart([b"tkd/2", json.dumps({**request, "id": number}).encode(), *data])
            while self.socket.poll(5000):
                _, text, *rest = self.socket.recv_multipart()
                reply = json.loads(text)
                if reply["id"] not in (number, 0):
                    continue  # to a request that was sent twice
                if reply["type"] != "error":
                    return reply, rest
                if reply["code"] != "busy":
                    raise SystemExit(reply["message"])
        raise SystemExit("the host does not answer; check its address, and the key")

    def upload(self, content: bytes) -> List[str]:
        chunks = [content[start : start + CHUNK] for start in range(0, len(content), CHUNK)]
        names = [hashlib.sha256(chunk).hexdigest() for chunk in chunks]
        for name in self.ask({"type": "have", "file": names})[0]["chunks"]:
            self.ask({"type": "put", "sha256": name}, chunks[names.index(name)])
        return names

    def download(self, names: List[str]) -> bytes:
        chunks = [self.ask({"type": "get", "sha256": name})[1][0] for name in names]
        if [hashlib.sha256(chunk).hexdigest() for chunk in chunks] != names:
            raise SystemExit("a chunk is damaged")
        return b"".join(chunks)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("address")
    parser.add_argument("model", type=Path)
    parser.add_argument("library", type=Path)
    parser.add_argument("--trials", type=int, default=64)
    parser.add_argument("--key", type=Path)
    given = parser.parse_args()

    host, job = Host(given.address, given.key), uuid.uuid4().hex
    spec = {"kind": "tune", "names": [given.model.name], "trials": given.trials}
    status, _ = host.ask(
        {"type": "submit", "job": job, "spec": spec, "models": [host.upload(given.model.read_bytes())]}
    )
    while status["state"] not in ("done", "failed", "cancelled"):
        time.sleep(0.5)
        status, _ = host.ask({"type": "follow", "job": job})
    if status["state"] != "done":
        raise SystemExit((status["outcome"]["failure"] or {"message": "the job was cancelled"})["message"])
    given.library.write_bytes(host.download(status["file"]))
    host.ask({"type": "release", "job": job})
    print(json.dumps(status["outcome"]["tuned"]))


if __name__ == "__main__":
    main()
