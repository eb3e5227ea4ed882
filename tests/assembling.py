"""Takes a model to a library, by a real worker."""

import pytest
from msgspec.structs import replace
from onnx import TensorProto, helper, load_model_from_string

from tkd_agent.engines.protocol import Compiler, Decision
from tkd_agent.graph.artifacts import Artifacts
from tkd_agent.jobs.compiling import NetworkCompiler
from tkd_agent.jobs.preparing import extract, store_networks
from tkd_agent.verify.compare import compare


class Compiled:
    def __init__(self, workers, model, dtype=None):
        self.workers, self.device = workers, workers.device
        (network,) = store_networks(["sample"], [model], {}, workers.folder)
        self.network = replace(network, dtype=dtype)
        self.artifacts = Artifacts.beside(self.network, self.device)
        self.compiler = NetworkCompiler(workers, self.network, self.artifacts, pytest.fail)
        with workers.runner() as self.worker:
            self.extraction = extract(self.worker, self.network, self.device, self.artifacts)

    def library(self, algorithm="direct", pick=1, chains=True):
        """With sampled programs: the engine's are at even places, and tilings at odd ones."""
        algorithms = {
            group: next((each for each in algorithms if each.name == algorithm), algorithms[0])
            for group, algorithms in self.extraction.groups.items()
        }
        programs = {
            task.key: self.worker.call(Compiler.sample, task, self.device, pick + 1, pick, timeout=120)[-1]
            for task in self.extraction.tasks
            if any(task.key in each.tasks for each in algorithms.values())
        }
        decision = Decision({group: each.name for group, each in algorithms.items()}, programs, chains=chains)
        path, applied = self.compiler.compile(decision)
        assert applied.programs == programs
        return str(path)

    def is_correct(self, *libraries):
        verdicts = self.worker.call(compare, self.network, list(libraries), 1, 0, timeout=120).libraries
        return all(verdict.correct for verdict in verdicts)


def with_outputs(model, *names):
    parsed = load_model_from_string(model)
    parsed.graph.output.extend(helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in names)
    return parsed.SerializeToString()
