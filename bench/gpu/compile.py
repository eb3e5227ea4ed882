"""Compiles every kernel of the benchmark networks with NVRTC for a TX2, tuned and untuned, in both precisions.

Nothing runs. A kernel that does not compile ends the command. CUDA_HOME chooses the toolkit.
"""

from __future__ import annotations

import argparse
from pathlib import Path

from msgspec.structs import replace

from picks import NETWORKS, TX2, builders, first_picks, model_file
from tkd_agent.engines.protocol import load_compiler
from tkd_agent.frontend.simplify import simplified
from tkd_agent.jobs.preparing import store_networks
from tkd_agent.runtime import nvrtc
from tkd_core.hardware.device import cuda_architecture


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--networks", nargs="+", default=NETWORKS, help="names, or ONNX files")
    parser.add_argument("--work", type=Path, default=Path("build/gpu"), help="delete it to search again")
    parser.add_argument("--arch", default="sm_62", help="NVRTC 10.2 for x86 has no Jetson's, and sm_61 is the nearest")
    given, compiler = parser.parse_args(), load_compiler()
    (work := given.work.resolve() / compiler.name()).mkdir(parents=True, exist_ok=True)
    device = replace(TX2, target=TX2.target.replace("sm_62", given.arch))
    print(f"NVRTC {nvrtc.version(cuda_architecture(device.target))}, the {compiler.name()} engine, {device.target}")
    print("| Network | Precision | Tasks with a pick | Tuned kernels | Untuned kernels |")
    with builders() as pool:
        for name in given.networks:
            model, shapes = model_file(name, work)
            for dtype in (None, "float16"):
                network = replace(store_networks([name], [model.read_bytes()], shapes, work)[0], dtype=dtype)
                extraction, decision, kernels = first_picks(pool, network, device, work)
                with simplified(network, device) as plain:
                    untuned = compiler.lower_untuned(plain, device, str(work / "untuned")).steps
                tuned_count = sum(len({launch.function for launch in each.code.launches}) for each in kernels)
                untuned_count = len({launch.function for step in untuned if step.code for launch in step.code.launches})
                picks = f"{len(decision.programs)} of {len(extraction.tasks)}"
                print(f"| {name} | {dtype or 'float32'} | {picks} | {tuned_count} | {untuned_count} |", flush=True)


if __name__ == "__main__":
    main()
