from msgspec.structs import replace

from fake_pool import DEVICE
from tkd_agent.frontend.network import Network
from tkd_agent.graph import artifacts
from tkd_agent.graph.artifacts import Artifacts


def test_a_plan_is_not_taken_for_one_of_another_version_precision_or_device(monkeypatch):
    network = Network("model", "work/model.onnx", {}, ())
    made = [Artifacts.beside(network, DEVICE), Artifacts.beside(replace(network, dtype="float16"), DEVICE)]
    made.append(Artifacts.beside(network, replace(DEVICE, target="llvm")))
    assert Artifacts.beside(network, DEVICE) == made[0]
    for version in ("tvm_version", "source_digest"):
        monkeypatch.setattr(artifacts, version, lambda: "the next one")
        made.append(Artifacts.beside(network, DEVICE))
    assert len(set(made)) == 5
