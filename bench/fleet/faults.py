"""Counts the measurements that a host loses or stores twice, while it and its agent are killed again and again."""

from __future__ import annotations

import argparse
import tempfile
from pathlib import Path

from torment import torment


def main() -> None:
    """Print the tally, and fail if a record was lost or doubled, or the job stopped."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        tally = torment(Path(folder), given.kills, given.seed)
    for name, value in tally._asdict().items():
        print(f"{name.replace('_', ' '):16}{value}")
    raise SystemExit(bool(tally.lost or tally.twice or tally.job != "running"))


if __name__ == "__main__":
    main()
