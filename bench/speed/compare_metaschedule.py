"""TKD on its MetaSchedule engine, beside stock MetaSchedule. Keep the machine idle; a stopped run resumes."""

from __future__ import annotations

import argparse
from pathlib import Path

from arms import Contest
from compare import NETWORKS, time_in_turn
from figures import tables


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("build/metaschedule"), help="delete it to measure again")
    parser.add_argument("--networks", nargs="+", choices=NETWORKS, default=["resnet18", "mobilenet-v2", "minilm"])
    parser.add_argument("--stock-minutes", type=float, default=60, help="on ResNet-18; 0 leaves it out")
    given = parser.parse_args()
    for name in given.networks:
        contest, is_headline = Contest(name, given.out / name), name == "resnet18"
        arms = [contest.tkd(4.5 if is_headline else 1.5)]
        arms += [contest.stock_metaschedule(given.stock_minutes)] if is_headline and given.stock_minutes else []
        print(tables([time_in_turn(contest, arms)]), flush=True)


if __name__ == "__main__":
    main()
