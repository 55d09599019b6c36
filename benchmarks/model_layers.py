"""Draws convolutions from the models of torchvision and timm."""

import multiprocessing
import random
import warnings
from typing import NamedTuple

import torch

Pair = tuple[int, int]
TORCHVISION = (
    "alexnet convnext_tiny densenet121 efficientnet_b0 efficientnet_v2_s googlenet inception_v3 mnasnet1_0 "
    "mobilenet_v2 mobilenet_v3_large regnet_x_3_2gf regnet_y_800mf resnet18 resnet50 resnext50_32x4d "
    "shufflenet_v2_x1_0 squeezenet1_1 swin_t vgg16 vit_b_16 wide_resnet50_2"
)
TIMM = (
    "convmixer_768_32 cspdarknet53 dla34 ese_vovnet39b fbnetv3_b ghostnet_100 hrnet_w18_small mixnet_m mobilevit_s "
    "poolformer_s12 repvgg_a2 res2net50_26w_4s rexnet_100 selecsls60 xception41"
)


class Convolution(NamedTuple):
    channels: int
    plane: Pair
    filters: int
    taps: Pair
    stride: Pair
    padding: Pair
    dilation: Pair
    groups: int

    def __str__(self) -> str:
        notes = {"stride": max(self.stride), "dilation": max(self.dilation), "groups": self.groups}
        sizes = f"{self.channels} to {self.filters}, {self.taps[0]}x{self.taps[1]} on {self.plane[0]} x {self.plane[1]}"
        return ", ".join([sizes, *(f"{name} {n}" for name, n in notes.items() if n > 1)])


def convolutions_of(name: str) -> list[Convolution]:
    """The distinct ones of a model, at its usual size of image."""
    import timm
    import torchvision

    found = set()

    def note(layer: torch.nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
        padding = tuple(n // 2 for n in layer.kernel_size) if layer.padding == "same" else layer.padding
        options = layer.kernel_size, layer.stride, padding, layer.dilation, layer.groups
        found.add(Convolution(layer.in_channels, tuple(inputs[0].shape[2:]), layer.out_channels, *options))

    with warnings.catch_warnings(action="ignore"):
        model = torchvision.models.get_model(name) if name in TORCHVISION.split() else timm.create_model(name)
    for layer in model.modules():
        if type(layer) is torch.nn.Conv2d:
            layer.register_forward_pre_hook(note)
    side = 299 if name == "inception_v3" else 224
    model.eval().to("meta")(torch.empty(1, 3, side, side, device="meta"))
    return sorted(found)


def draw(seed: int, count: int) -> list[Convolution]:
    """Each draw picks a model and then one of its convolutions, so that a model with many shapes counts no more."""
    with multiprocessing.get_context("fork").Pool() as pool:
        models = pool.map(convolutions_of, [*TORCHVISION.split(), *TIMM.split()], 1)
    generator, drawn = random.Random(seed), dict[Convolution, None]()
    while len(drawn) < min(count, len(set().union(*models))):
        drawn[generator.choice(generator.choice(models))] = None
    return list(drawn)
