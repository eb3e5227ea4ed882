"""Writes one of the networks that the demo and the benchmarks tune, as an ONNX file."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path
from typing import Any, Dict, List, Optional, Sequence

import numpy as np
from onnx import TensorProto, helper, numpy_helper

Weights = Dict[str, np.ndarray]


class _Classifier:
    """Builds a graph layer by layer. Without `pretrained` weights it draws seeded ones."""

    def __init__(self, pretrained: Optional[Weights] = None) -> None:
        self._pretrained = pretrained
        self._rng = np.random.default_rng(0)
        self._nodes: List[Any] = []
        self._weights: List[Any] = []

    def apply(self, operator: str, inputs: Sequence[str], **attributes: Any) -> str:
        output = f"t{len(self._nodes)}"
        self._nodes.append(helper.make_node(operator, inputs, [output], **attributes))
        return output

    def constant(self, value: Any) -> str:
        self._weights.append(numpy_helper.from_array(np.asarray(value, np.float32), f"w{len(self._weights)}"))
        return str(self._weights[-1].name)

    def weight(self, name: str, shape: Sequence[int], mean: float = 0.0) -> str:
        if self._pretrained:
            return self.constant(self._pretrained[name])
        spread = np.prod(shape[1:]) ** -0.5 if len(shape) > 1 else 0.05
        return self.constant(self._rng.normal(mean, spread, shape))

    def convolution(self, x: str, names: Sequence[str], shape: Sequence[int], stride: int = 1, groups: int = 1) -> str:
        """With its batch normalisation. `shape` is channels out, channels in, kernel."""
        outputs, inputs, kernel = shape
        filters = self.weight(f"{names[0]}.weight", (outputs, inputs // groups, kernel, kernel))
        x = self.apply("Conv", [x, filters], strides=[stride] * 2, pads=[kernel // 2] * 4, group=groups)
        means = {"weight": 1.0, "bias": 0.0, "running_mean": 0.0, "running_var": 1.0}
        statistics = [self.weight(f"{names[1]}.{part}", [outputs], mean) for part, mean in means.items()]
        return self.apply("BatchNormalization", [x, *statistics])

    def pooled(self, x: str) -> str:
        return self.apply("Flatten", [self.apply("GlobalAveragePool", [x])])

    def dense(self, x: str, outputs: int, inputs: int) -> str:
        weights = self.weight("fc.weight", (outputs, inputs)), self.weight("fc.bias", [outputs])
        return self.apply("Gemm", [x, *weights], transB=1)

    def finish(self, x: str, given: Sequence[int] = (1, 3, 224, 224), returned: Sequence[int] = (1, 1000)) -> bytes:
        image = helper.make_tensor_value_info("image", TensorProto.FLOAT, given)
        logits = helper.make_tensor_value_info(x, TensorProto.FLOAT, returned)
        graph = helper.make_graph(self._nodes, "classifier", [image], [logits], self._weights)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=7).SerializeToString()


def _download(repository: str, file: str) -> Optional[Path]:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(repository, file))
    except Exception as error:  # offline, the hub's client raises its transport's errors as well as its own
        print(f"{repository} cannot be fetched from the model hub ({type(error).__name__})", file=sys.stderr)
        return None


def resnet18() -> bytes:
    from safetensors.numpy import load_file

    file = _download("timm/resnet18.a1_in1k", "model.safetensors")
    if file is None:
        print("using seeded weights: the latency is the same, but the outputs mean nothing", file=sys.stderr)
    net = _Classifier(load_file(file) if file else None)
    x = net.apply("Relu", [net.convolution("image", ("conv1", "bn1"), (64, 3, 7), stride=2)])
    x, inputs = net.apply("MaxPool", [x], kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4), 64
    for stage, outputs in enumerate((64, 128, 256, 512), 1):
        for block in (f"layer{stage}.0", f"layer{stage}.1"):
            stride = outputs // inputs
            y = net.convolution(x, (f"{block}.conv1", f"{block}.bn1"), (outputs, inputs, 3), stride)
            y = net.convolution(net.apply("Relu", [y]), (f"{block}.conv2", f"{block}.bn2"), (outputs, outputs, 3))
            if stride > 1:
                x = net.convolution(x, (f"{block}.downsample.0", f"{block}.downsample.1"), (outputs, inputs, 1), stride)
            x, inputs = net.apply("Relu", [net.apply("Add", [y, x])]), outputs
    return net.finish(net.dense(net.pooled(x), 1000, inputs))


def mobilenet_v2() -> bytes:
    """With seeded weights."""
    net = _Classifier()
    limits = [net.constant(0), net.constant(6)]

    def layer(x: str, shape: Sequence[int], stride: int = 1, groups: int = 1) -> str:
        return net.apply("Clip", [net.convolution(x, ("", ""), shape, stride, groups), *limits])

    x, inputs = layer("image", (32, 3, 3), stride=2), 32
    # Expansion, channels, blocks, and the first block's stride.
    stages = [(1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1), (6, 160, 3, 2), (6, 320, 1, 1)]
    for expansion, outputs, blocks, stride in stages:
        for block in range(blocks):
            wide = inputs * expansion
            y = layer(x, (wide, inputs, 1)) if expansion > 1 else x
            y = layer(y, (wide, wide, 3), 1 if block else stride, groups=wide)
            y = net.convolution(y, ("", ""), (outputs, wide, 1))
            x, inputs = net.apply("Add", [y, x]) if block else y, outputs
    return net.finish(net.dense(net.pooled(layer(x, (1280, inputs, 1))), 1000, 1280))


def mobilenet_v3() -> bytes:
    """The large one, with seeded weights."""
    net = _Classifier()

    def gate(x: str) -> str:
        return net.apply("HardSigmoid", [x], alpha=1 / 6, beta=0.5)

    def layer(x: str, shape: Sequence[int], swish: bool, stride: int = 1, groups: int = 1) -> str:
        x = net.convolution(x, ("", ""), shape, stride, groups)
        return net.apply("Mul", [x, gate(x)]) if swish else net.apply("Relu", [x])

    def pointwise(x: str, outputs: int, inputs: int) -> str:
        return net.apply("Conv", [x, net.weight("", (outputs, inputs, 1, 1)), net.weight("", [outputs])])

    # Kernel, expanded channels, channels out, those of the squeeze if there is one, and stride.
    blocks = [
        (3, 16, 16, 0, 1), (3, 64, 24, 0, 2), (3, 72, 24, 0, 1), (5, 72, 40, 24, 2), (5, 120, 40, 32, 1),
        (5, 120, 40, 32, 1), (3, 240, 80, 0, 2), (3, 200, 80, 0, 1), (3, 184, 80, 0, 1), (3, 184, 80, 0, 1),
        (3, 480, 112, 120, 1), (3, 672, 112, 168, 1), (5, 672, 160, 168, 2), (5, 960, 160, 240, 1),
        (5, 960, 160, 240, 1),
    ]  # fmt: skip
    x, inputs = layer("image", (16, 3, 3), swish=True, stride=2), 16
    for kernel, wide, outputs, squeezed, stride in blocks:
        swish = outputs >= 80
        y = layer(x, (wide, inputs, 1), swish) if wide > inputs else x
        y = layer(y, (wide, wide, kernel), swish, stride, groups=wide)
        if squeezed:
            summary = net.apply("Relu", [pointwise(net.apply("GlobalAveragePool", [y]), squeezed, wide)])
            y = net.apply("Mul", [y, gate(pointwise(summary, wide, squeezed))])
        y = net.convolution(y, ("", ""), (outputs, wide, 1))
        x, inputs = net.apply("Add", [y, x]) if (stride, inputs) == (1, outputs) else y, outputs
    x = net.dense(net.pooled(layer(x, (960, inputs, 1), swish=True)), 1280, 960)
    return net.finish(net.dense(net.apply("Mul", [x, gate(x)]), 1000, 1280))


def unet() -> bytes:
    """A small segmenter with seeded weights: one level down and up at 256x256, and two classes at 512x512."""
    net = _Classifier()

    def layer(x: str, outputs: int, inputs: int) -> str:
        return net.apply("Relu", [net.convolution(x, ("", ""), (outputs, inputs, 3))])

    top = layer("image", 16, 3)
    x = layer(net.apply("MaxPool", [top], kernel_shape=[2, 2], strides=[2, 2]), 32, 16)
    x = net.apply("ConvTranspose", [x, net.weight("", (32, 16, 2, 2)), net.weight("", [16])], strides=[2, 2])
    x = layer(net.apply("Concat", [top, x], axis=1), 16, 32)
    x = net.apply("Conv", [x, net.weight("", (2, 16, 1, 1)), net.weight("", [2])])
    x = net.apply("Resize", [x, "", net.constant([1, 1, 2, 2])], mode="linear")
    return net.finish(x, (1, 3, 256, 256), (1, 2, 512, 512))


def _one_convolution(size: int, shape: Sequence[int], groups: int = 1) -> bytes:
    net = _Classifier()
    x = net.apply("Relu", [net.convolution("image", ("", ""), shape, groups=groups)])
    return net.finish(x, (1, shape[1], size, size), (1, shape[0], size, size))


def _one_dense_layer() -> bytes:
    net = _Classifier()
    return net.finish(net.dense("image", 640, 448), (80, 448), (80, 640))


def minilm() -> bytes:
    file = _download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    return file.read_bytes() if file else sys.exit(1)


NETWORKS = {
    "resnet18": resnet18,
    "mobilenet-v2": mobilenet_v2,
    "mobilenet-v3": mobilenet_v3,
    "minilm": minilm,
    "unet": unet,
    # Single operators, of shapes that nothing shipped has seen.
    "convolution": lambda: _one_convolution(30, (144, 112, 3)),
    "depthwise": lambda: _one_convolution(38, (224, 224, 5), groups=224),
    "dense": _one_dense_layer,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("network", choices=NETWORKS)
    parser.add_argument("out", type=Path)
    arguments = parser.parse_args()
    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    arguments.out.write_bytes(NETWORKS[arguments.network]())
