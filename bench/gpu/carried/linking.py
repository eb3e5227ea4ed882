"""Links a packed network from the best of its kernels' first few candidates, and checks and times it."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Dict, List, Optional, Tuple

import numpy as np

from packed import Gpu, Stored, arguments_of, arrays, candidates_of, median_ms
from tkd_agent.graph.emit import write_library
from tkd_agent.graph.executable import Executable, Step
from tkd_agent.graph.weights import WeightTransform
from tkd_agent.runtime.binding import Library
from tkd_agent.verify.tolerance import Expected, assess
from trials import CORES, Trials


def kernels_of(network: Stored) -> List[str]:
    """Lists the kernels that there is anything to decide about."""
    calls = (
        call for layer in network["layers"] if layer["group"] for some in layer["algorithms"].values() for call in some
    )
    return list(dict.fromkeys(kernel for kernel, _, _ in calls if kernel))


def _algorithms(network: Stored, trials: Trials, count: int) -> Dict[str, str]:
    """With one candidate nothing has been measured, and each layer has the algorithm that `--trials 0` would take."""
    if count == 1:
        return dict(network["first"])
    seconds: Dict[str, Dict[str, float]] = {}
    for layer in filter(lambda layer: layer["group"], network["layers"]):
        totals = seconds.setdefault(layer["group"], {})
        for name, calls in layer["algorithms"].items():
            totals[name] = totals.get(name, 0) + sum(trials.best(kernel, count)[0] for kernel, _, _ in calls if kernel)
    return {group: min(totals, key=totals.__getitem__) for group, totals in seconds.items()}


def link_network(network: Stored, gpu: Gpu, trials: Trials, count: int, path: Path) -> None:
    chosen, tensors = _algorithms(network, trials, count), arguments_of(network["tensors"])
    calls = [call for layer in network["layers"] for call in layer["algorithms"][chosen.get(layer["group"], "direct")]]
    winners = {kernel: trials.best(kernel, count)[1] for kernel, _, _ in calls if kernel}
    with ThreadPoolExecutor(CORES) as pool:
        codes = dict(zip(winners, pool.map(gpu.code, winners, winners.values())))

    def step(kernel: Optional[str], inputs: List[int], outputs: List[int]) -> Step:
        if kernel is None:
            return Step(None, inputs[:1], outputs)
        positions = candidates_of(kernel)[winners[kernel]]["positions"][: len(inputs)]
        return Step(codes[kernel], [inputs[position] for position in positions], outputs)

    def weight(tensor: int) -> np.ndarray:
        if stored := network["transformed"].get(str(tensor)):
            transform = WeightTransform(*stored)
            return transform.apply(weight(transform.source), tensors[tensor].shape)
        values, *places = (arrays()[name] for name in network["weights"][str(tensor)])
        return np.asarray(values[places[0]] if places else values)

    steps = [step(*call) for call in calls]
    write_library(Executable(tensors, network["inputs"], network["outputs"], steps, weight), gpu.platform, path)


def run_network(path: Path, network: Stored) -> Tuple[Optional[str], Optional[float], float]:
    """Returns what is wrong with its outputs, their largest error, and a whole call's milliseconds."""
    inputs = {name: arrays()[stored] for name, stored in network["given"].items()}
    with closing(Library(path)) as library:
        expected = [Expected(arrays()[values], arrays()[allowed]) for values, allowed in network["expected"]]
        finding = assess([name for name, _ in network["outputs"]], library(inputs), expected)
        return finding.fault, finding.largest_error, median_ms(lambda: library(inputs))
