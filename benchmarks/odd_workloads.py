"""Shapes that are only measured. No rule of the automatic scheduler may be fitted to them, and none has a schedule."""

import math
from dataclasses import dataclass

from layer_workloads import Shape

import schedconv as sc
from schedconv import library


@dataclass(frozen=True)
class Filter:
    """Float32, with reflected borders."""

    taps: tuple[int, ...]
    shape: tuple[int, ...] = (8192, 8192)
    stride: int = 1
    dilation: int = 1
    separable: bool = False

    def func(self) -> sc.Func:
        letters = "zyx"[-len(self.shape) :]
        image = sc.Input("image", sc.sizes(" ".join(letters.upper())), "float32")
        weights = sc.Input("weights", self.taps, "float32")
        if self.separable:
            return library.separable(image, weights)
        axes = sc.axes(**{a: (length + self.stride - 1) // self.stride for a, length in zip(letters, image.shape)})
        taps = sc.axes(**{f"k{a}": count for a, count in zip(letters, self.taps)})
        at = tuple(axis * self.stride + (tap - tap.extent // 2) * self.dilation for axis, tap in zip(axes, taps))
        func = sc.Func("filtered")
        func[axes] = sc.sum(sc.border(image, "reflect")[at] * weights[taps], taps)
        return func

    @property
    def multiply_adds(self) -> int:
        """For one output."""
        return math.prod(self.taps) * (len(self.shape) if self.separable else 1)


FILTERS = {
    "9x4": Filter((9, 4)),
    "5x14": Filter((5, 14)),
    "19x19": Filter((19, 19)),
    "1x27": Filter((1, 27)),
    "33x2": Filter((33, 2)),
    "7x7, stride 2": Filter((7, 7), stride=2),
    "5x5, dilation 2": Filter((5, 5), dilation=2),
    "6x6 on 7001 x 9001": Filter((6, 6), (7001, 9001)),
    "separable, 11 taps": Filter((11,), separable=True),
    "1D, 50 taps": Filter((50,), (2**26,)),
    "3D, 2x3x5": Filter((2, 3, 5), (256, 512, 512)),
}
LAYERS = {
    "48 to 40, 5x5": Shape(8, 48, 96, 128, 40, 5, padding=2),
    "48 to 40, 5x5, stride 2": Shape(8, 48, 96, 128, 40, 5, stride=2, padding=2),
    "96 to 160, 3x3, stride 2": Shape(24, 96, 40, 40, 160, 3, stride=2),
    "3 to 48, 5x5, stride 2": Shape(12, 3, 300, 400, 48, 5, stride=2, padding=2),
    "24 to 24, 3x3": Shape(1, 24, 720, 1280, 24, 3),
    "200 to 136, 3x3": Shape(24, 200, 19, 19, 136, 3),
    "176 to 336, 1x1": Shape(20, 176, 33, 33, 336, 1, padding=0),
    "depthwise 120, 5x5": Shape(24, 120, 45, 45, 120, 5, padding=2, groups=120),
}
