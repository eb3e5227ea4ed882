"""The benchmark networks in PyTorch, with random weights. They take and give float32, as TKD's libraries do."""

from __future__ import annotations

from typing import Any, Callable, Dict, List, Optional

import torch
from torch import Tensor, nn
from torch.nn import functional


def _convolution(attributes: Dict[str, Any], x: Tensor, filters: Tensor, bias: Optional[Tensor] = None) -> Tensor:
    strides, padding = attributes.get("strides", 1), attributes.get("pads", [0] * 4)[:2]
    return functional.conv2d(x, filters, bias, strides, padding, groups=attributes.get("group", 1))


_OPERATORS: Dict[str, Callable[..., Tensor]] = {
    "Conv": _convolution,
    "MaxPool": lambda a, x: functional.max_pool2d(x, a["kernel_shape"], a["strides"], a["pads"][:2]),
    "GlobalAveragePool": lambda _, x: functional.adaptive_avg_pool2d(x, 1),
    "Gemm": lambda _, x, weights, bias: functional.linear(x, weights, bias),
    "Flatten": lambda _, x: x.flatten(1),
    "Relu": lambda _, x: x.relu(),
    "Clip": lambda _, x, low, high: functional.relu6(x),
    "HardSigmoid": lambda _, x: functional.hardsigmoid(x),
    "HardSwish": lambda _, x: functional.hardswish(x),
    "Add": lambda _, x, y: x + y,
    "Mul": lambda _, x, y: x * y,
}


class _MiniLm(nn.Module):
    """PyTorch's own encoder, which takes its fused path for inference."""

    def __init__(self) -> None:
        super().__init__()
        self.words, self.places, self.kinds = (nn.Embedding(count, 384) for count in (30522, 512, 2))
        self.norm = nn.LayerNorm(384)
        layer = nn.TransformerEncoderLayer(384, 12, 1536, activation="gelu", batch_first=True)
        self.layers = nn.ModuleList(nn.TransformerEncoder(layer, 6).layers)

    def forward(self, words: Tensor, mask: Tensor, kinds: Tensor) -> Tensor:
        x, padding = self.norm(self.words(words) + self.places.weight[: words.shape[1]] + self.kinds(kinds)), mask == 0
        for layer in self.layers:
            x = layer(x, src_key_padding_mask=padding)
        return x.float()


def build(network: Dict[str, Any], device: str, dtype: torch.dtype, layout: torch.memory_format) -> Callable[..., Any]:
    """A convolutional network is run node by node, as its own module would be."""
    if network["name"] == "minilm":
        return _MiniLm().eval().to(device, dtype)
    nodes = _with_hard_swish(network["nodes"])
    if unknown := {operator for operator, *_ in nodes} - _OPERATORS.keys():
        raise RuntimeError(f"no {min(unknown)} here")

    def placed(tensor: Tensor) -> Tensor:
        return tensor.to(device, dtype, memory_format=layout if tensor.dim() == 4 else torch.contiguous_format)

    weights = {name: placed(0.02 * torch.randn(shape)) for name, shape in network["shapes"].items()}

    def run(*given: Tensor) -> Tensor:
        values = {**weights, **dict(zip(network["given"], map(placed, given)))}
        for operator, inputs, output, attributes in nodes:
            values[output] = _OPERATORS[operator](attributes, *(values[name] for name in inputs))
        return values[nodes[-1][2]].float()

    return run


def _with_hard_swish(nodes: List[Any]) -> List[Any]:
    """PyTorch has one kernel for a value times its own gate."""
    joined: List[Any] = []
    for operator, inputs, output, attributes in nodes:
        if operator == "Mul" and joined[-1][0] == "HardSigmoid" and {*inputs} == {*joined[-1][1], joined[-1][2]}:
            joined[-1] = "HardSwish", joined[-1][1], output, {}
        else:
            joined.append((operator, inputs, output, attributes))
    return joined
