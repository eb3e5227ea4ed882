"""`tkd-agent tune`, with another cost model in the student's place."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any, Callable

from tkd_agent import cli
from tkd_agent.measure import serve, worker

_WORKER = "--worker"


def tune_with(cost_models: Callable[[Path], Any]) -> None:
    """Each worker runs the script again. `cost_models` gets --out there, and returns what replaces `student_model`."""
    if sys.argv[1] == _WORKER:
        from guarded import guard_features
        from tkd_agent.search import cost_model

        guard_features()
        cost_model.student_model = cost_models(Path(sys.argv[2]))
        serve.main()
    out = Path(sys.argv[sys.argv.index("--out") + 1])
    worker.SERVE = [str(Path(sys.argv[0]).resolve()), _WORKER, str(out.resolve())]
    sys.exit(cli.main(["tune", *sys.argv[1:]]))
