"""ONNX's own operator tests, through the steps of a job with `--trials 0`. A stopped run resumes.

A case counts if its tensors are plain and ONNX Runtime passes it. Every input but the first becomes a weight. It
passes if the untuned and the tuned library both pass the check, on the case's data and on two variations of it.
"""

from __future__ import annotations

import argparse
import json
import math
import tempfile
import threading
from collections import defaultdict
from pathlib import Path
from typing import Any, Dict, Iterator, List, NamedTuple, Optional, Tuple

import numpy as np
import onnx
from onnx import numpy_helper
from tqdm import tqdm

from tkd_agent.engines.installed import installed_engine
from tkd_agent.frontend.network import Network
from tkd_agent.graph.artifacts import Artifacts
from tkd_agent.jobs.compiling import NetworkCompiler
from tkd_agent.jobs.preparing import compile_untuned, extract, store_to_tune
from tkd_agent.jobs.standalone import StandaloneLink
from tkd_agent.measure.libraries import native_name
from tkd_agent.measure.pool import WorkerPool
from tkd_agent.measure.worker import CallFailed
from tkd_agent.search.tuner import Tuner
from tkd_agent.verify.compare import is_correct, try_reference
from tkd_core.costmodel.bundle import SHIPPED_STUDENTS
from tkd_core.errors import InputError, TkdError, gist
from tkd_core.jobs.specs import TuneJob
from tkd_core.system.sessions import open_session

CASES = Path(onnx.__file__).parent / "backend" / "test" / "data" / "node"
PASSED, REFUSED, CRASHED, WRONG = "passed", "refused", "crashed", "wrong"

_SECONDS = 120


class Case(NamedTuple):
    """One test, whose model has at most one input."""

    name: str
    model: Any
    inputs: Dict[str, np.ndarray]


def names() -> List[str]:
    """Lists the tests, less those that only spell out another's definition."""
    return sorted(folder.name for folder in CASES.iterdir() if "_expanded" not in folder.name)


def read_case(name: str) -> Optional[Case]:
    """Returns None for a test that does not count."""
    model = onnx.load(str(CASES / name / "model.onnx"))
    graph = model.graph
    kinds = [value.type.tensor_type.elem_type for value in (*graph.input, *graph.output)]
    if not all(kind in (*range(1, 8), *range(9, 14)) for kind in kinds):
        return None

    def arrays(role: str, values: Any) -> Iterator[np.ndarray]:
        for number in range(len(values)):
            yield numpy_helper.to_array(onnx.load_tensor(str(CASES / name / f"test_data_set_0/{role}_{number}.pb")))

    given = dict(zip((value.name for value in graph.input), arrays("input", graph.input)))
    inputs = {value.name: given.pop(value.name) for value in graph.input[:1]}
    graph.initializer.extend(numpy_helper.from_array(array, weight) for weight, array in given.items())
    del graph.input[1:]
    model.ir_version = max(model.ir_version, 4)
    try:
        found = open_session(model.SerializeToString(), 1).run(None, inputs)
        for ours, theirs in zip(found, arrays("output", graph.output)):
            np.testing.assert_allclose(ours, theirs, rtol=1e-3, atol=1e-5)
    except Exception:  # ONNX Runtime's errors share no base class
        return None
    return Case(name, model, inputs)


def _store(case: Case, folder: Path) -> Network:
    files = [folder / "case.onnx", *(folder / "input.npy" for _ in case.inputs)]
    files[0].write_bytes(case.model.SerializeToString())
    for array in case.inputs.values():
        np.save(files[1], array)
    return store_to_tune(TuneJob(names=(case.name,), samples=tuple(case.inputs)), files, folder)


def _libraries(workers: WorkerPool, network: Network) -> List[Path]:
    artifacts = Artifacts.beside(network, workers.device)
    untuned = workers.build(lambda builder: compile_untuned(builder, network, workers.device, artifacts))
    if not native_name(untuned):  # only TVM can run it, and a job ships it as it is
        return [untuned]
    extraction = workers.build(lambda builder: extract(builder, network, workers.device, artifacts))
    if not extraction.kernels:
        return [untuned]
    link = StandaloneLink(SHIPPED_STUDENTS["cpu"].read_bytes(), lambda _: None)
    decision = Tuner(workers, extraction, link).decide(-math.inf)
    return [untuned, NetworkCompiler(workers, network, artifacts, lambda _: None).compile(decision).path]


def try_case(workers: WorkerPool, case: Case) -> Tuple[str, str]:
    """Returns the outcome, and its cause."""
    try:
        network = _store(case, workers.folder)
        with workers.runner() as runner:
            runner.call(try_reference, network, 0, timeout=_SECONDS)
        libraries = _libraries(workers, network)
        with workers.runner() as runner:
            verdicts = [runner.call(is_correct, network, str(each), 0, timeout=_SECONDS) for each in libraries]
    except InputError as error:
        return REFUSED, str(error)
    except (CallFailed, TkdError) as error:
        return CRASHED, gist(error)
    return (PASSED, "") if all(verdicts) else (WRONG, f"the untuned and the tuned library are right: {verdicts}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    default = Path(f"build/operators-{installed_engine()}.json")
    parser.add_argument("--out", type=Path, default=default, help="the outcomes so far; delete it to try all again")
    parser.add_argument("--retry", action="store_true", help="try again those that did not pass")
    given = parser.parse_args()
    given.out.parent.mkdir(parents=True, exist_ok=True)
    outcomes = json.loads(given.out.read_text()) if given.out.exists() else {}
    left = [name for name in names() if name not in outcomes or (given.retry and outcomes[name][0] != PASSED)]
    with tempfile.TemporaryDirectory() as folder, WorkerPool(Path(folder), "cpu", None, threading.Event()) as workers:
        for case in tqdm(list(filter(None, map(read_case, left))), mininterval=10):
            outcomes[case.name] = try_case(workers, case)
            given.out.with_suffix(".draft").write_text(json.dumps(outcomes))
            given.out.with_suffix(".draft").replace(given.out)
    grouped = defaultdict(list)
    for name, (outcome, cause) in outcomes.items():
        grouped[outcome].append(f"{name}: {cause}")
    print(*(f"{outcome}, {line}" for outcome in (REFUSED, CRASHED, WRONG) for line in grouped[outcome]), sep="\n")
    counts = ", ".join(f"{len(grouped[outcome])} {outcome}" for outcome in (PASSED, REFUSED, CRASHED, WRONG))
    print(f"Of {len(outcomes)} cases, {counts}.")


if __name__ == "__main__":
    main()
