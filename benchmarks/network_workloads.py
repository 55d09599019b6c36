"""Three classic networks with random weights, each as a PyTorch module and as an ONNX model of the same weights.

The model is written from the module here, since PyTorch's exporter would spell LRN as a dozen other operators.
"""

from collections.abc import Callable
from dataclasses import dataclass

import onnx
import torch
from torch import nn


def lenet() -> nn.Sequential:
    """Caffe's, which has no ReLU after its convolutions."""
    features = nn.Conv2d(1, 20, 5), nn.MaxPool2d(2), nn.Conv2d(20, 50, 5), nn.MaxPool2d(2)
    return nn.Sequential(*features, nn.Flatten(), nn.Linear(800, 500), nn.ReLU(), nn.Linear(500, 10))


def alexnet() -> nn.Sequential:
    """Caffe's, with the paper's groups and local response normalisation."""
    return nn.Sequential(
        *(nn.Conv2d(3, 96, 11, stride=4), nn.ReLU(), nn.LocalResponseNorm(5), nn.MaxPool2d(3, 2)),
        *(nn.Conv2d(96, 256, 5, padding=2, groups=2), nn.ReLU(), nn.LocalResponseNorm(5), nn.MaxPool2d(3, 2)),
        *(nn.Conv2d(256, 384, 3, padding=1), nn.ReLU()),
        *(nn.Conv2d(384, 384, 3, padding=1, groups=2), nn.ReLU()),
        *(nn.Conv2d(384, 256, 3, padding=1, groups=2), nn.ReLU(), nn.MaxPool2d(3, 2), nn.Flatten()),
        *(nn.Linear(9216, 4096), nn.ReLU(), nn.Linear(4096, 4096), nn.ReLU(), nn.Linear(4096, 1000)),
    )


def normalised(channels: int, filters: int, taps: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(channels, filters, taps, stride, taps // 2, bias=False), nn.BatchNorm2d(filters))


class Bottleneck(nn.Module):
    def __init__(self, channels: int, width: int, stride: int) -> None:
        super().__init__()
        narrow, wide = normalised(channels, width, 1), normalised(width, 4 * width, 1)
        self.branch = nn.Sequential(narrow, nn.ReLU(), normalised(width, width, 3, stride), nn.ReLU(), wide)
        self.shortcut = nn.Sequential() if channels == 4 * width else normalised(channels, 4 * width, 1, stride)

    def forward(self, maps: torch.Tensor) -> torch.Tensor:
        return self.branch(maps).add_(self.shortcut(maps)).relu_()


def resnet50() -> nn.Sequential:
    """With the stride on the 3x3, as torchvision has it."""
    layers, channels = [normalised(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], 64
    for width, count in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for n in range(count):
            layers.append(Bottleneck(channels, width, 2 if n == 0 and width > 64 else 1))
            channels = 4 * width
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(2048, 1000))


@dataclass(frozen=True)
class Workload:
    """The result is the scores, with no softmax, which would hide an error in all but the largest."""

    layers: Callable[[], nn.Sequential]
    shape: tuple[int, int, int]
    spread: float = 1  # of the pixels

    def images(self, batch: int, seed: int = 0) -> torch.Tensor:
        """Each has its own contrast in each colour: plain noise would give nearly the same scores for all."""
        random = torch.Generator().manual_seed(seed)
        contrast = 0.5 + torch.rand((batch, self.shape[0], 1, 1), generator=random)
        return torch.randn((batch, *self.shape), generator=random) * contrast * self.spread

    @torch.no_grad()
    def module(self) -> nn.Sequential:
        """In float32, on the CPU, for inference. Every layer keeps the scale of its input, so float16 holds all."""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            module = self.layers()
            for layer in module.modules():
                _randomise(layer)
        for block in module:
            if isinstance(block, Bottleneck):
                block.branch[-1][1].weight *= 0.25  # else each block would double the variance
        return module.eval().requires_grad_(False)

    def model(self, module: nn.Sequential) -> onnx.ModelProto:
        writer = _Writer()
        writer.layer(module, "", "image")
        writer.nodes[-1].output[0] = "scores"
        ends = {"image": ["batch", *self.shape], "scores": ["batch", module[-1].out_features]}
        image, scores = (onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ends[name]) for name in ends)
        graph = onnx.helper.make_graph(writer.nodes, self.layers.__name__, [image], [scores], writer.weights)
        return onnx.helper.make_model_gen_version(graph, opset_imports=[onnx.helper.make_opsetid("", 17)])


def _randomise(layer: nn.Module) -> None:
    if isinstance(layer, nn.Conv2d | nn.Linear):
        nn.init.kaiming_normal_(layer.weight)
    if isinstance(layer, nn.BatchNorm2d):
        layer.running_mean.normal_(0, 0.1)
        layer.running_var.uniform_(0.5, 2)
        layer.weight.uniform_(0.8, 1.2).mul_(layer.running_var.sqrt())
    if getattr(layer, "bias", None) is not None:
        layer.bias.normal_(0, 0.1)
    if isinstance(layer, nn.ReLU):
        layer.inplace = True  # which spares eager PyTorch some memory


class _Writer:
    """Names a node, and its result, by its operator and the module's path: Gemm_16."""

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.weights: list[onnx.TensorProto] = []

    def layer(self, layer: nn.Module, path: str, maps: str) -> str:
        def node(operator: str, *inputs: str, **attributes: object) -> str:
            name = f"{operator}{path}"
            own = {} if isinstance(layer, Bottleneck) else layer.state_dict()  # in the order that ONNX takes them
            held = {f"{name}_{key}": array for key, array in own.items() if array.is_floating_point()}
            self.weights += [onnx.numpy_helper.from_array(array.numpy(), key) for key, array in held.items()]
            self.nodes.append(onnx.helper.make_node(operator, [*inputs, *held], [name], name, **attributes))
            return name

        match layer:
            case nn.Sequential():
                for n, each in enumerate(layer):
                    maps = self.layer(each, f"{path}_{n}", maps)
                return maps
            case Bottleneck():
                branches = (self.layer(each, f"{path}_{name}", maps) for name, each in layer.named_children())
                return node("Relu", node("Add", *branches))
            case nn.Conv2d(kernel_size=taps, stride=strides, padding=pads):
                return node("Conv", maps, kernel_shape=taps, strides=strides, pads=pads * 2, group=layer.groups)
            case nn.MaxPool2d(kernel_size=taps, stride=stride, padding=pad):
                return node("MaxPool", maps, kernel_shape=[taps] * 2, strides=[stride] * 2, pads=[pad] * 4)
            case nn.LocalResponseNorm():
                return node("LRN", maps, size=layer.size, alpha=layer.alpha, beta=layer.beta, bias=layer.k)
            case nn.BatchNorm2d():
                return node("BatchNormalization", maps, epsilon=layer.eps)
            case nn.Linear():
                return node("Gemm", maps, transB=1)
        return node(
            {nn.ReLU: "Relu", nn.Flatten: "Flatten", nn.AdaptiveAvgPool2d: "GlobalAveragePool"}[type(layer)], maps
        )


# AlexNet's normalisation does nothing to values near 1, and its squares pass float16 at 256.
WORKLOADS = {
    "lenet": Workload(lenet, (1, 28, 28)),
    "alexnet": Workload(alexnet, (3, 227, 227), spread=8),
    "resnet50": Workload(resnet50, (3, 224, 224)),
}
