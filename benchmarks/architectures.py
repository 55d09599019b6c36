"""Whole models with random weights: torchvision's and timm's by name, a U-Net, a detector and a super-resolver."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def unit(channels: int, filters: int, taps: int = 3, stride: int = 1, then: type[nn.Module] = nn.ReLU) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(channels, filters, taps, stride, taps // 2, bias=False), nn.BatchNorm2d(filters), then()
    )


class UNet(nn.Module):
    """With bilinear steps up, which end at the sizes of the way down."""

    def __init__(self, width: int = 32, levels: int = 4) -> None:
        super().__init__()
        widths = [width << level for level in range(levels + 1)]
        self.down = nn.ModuleList(nn.Sequential(unit(a, b), unit(b, b)) for a, b in zip([3, *widths], widths))
        self.up = nn.ModuleList(nn.Sequential(unit(3 * n, n), unit(n, n)) for n in widths[-2::-1])
        self.head = nn.Conv2d(width, 2, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips = [x := self.down[0](x)]
        for stage in self.down[1:]:
            skips.append(x := stage(F.max_pool2d(x, 2)))
        for stage, skip in zip(self.up, skips[-2::-1]):
            x = stage(torch.cat([skip, F.interpolate(x, skip.shape[2:], mode="bilinear")], 1))
        return self.head(x)


class CrossStage(nn.Module):
    """Half of the channels pass through residual pairs of layers, and every step's result is kept."""

    def __init__(self, channels: int, filters: int, pairs: int) -> None:
        super().__init__()
        half = filters // 2
        self.first, self.last = (
            unit(channels, filters, 1, then=nn.SiLU),
            unit((2 + pairs) * half, filters, 1, then=nn.SiLU),
        )
        self.pairs = nn.ModuleList(
            nn.Sequential(*(unit(half, half, then=nn.SiLU) for _ in range(2))) for _ in range(pairs)
        )

    def forward(self, x: Tensor) -> Tensor:
        parts = list(self.first(x).chunk(2, 1))
        for pair in self.pairs:
            parts.append(parts[-1] + pair(parts[-1]))
        return self.last(torch.cat(parts, 1))


class Detector(nn.Module):
    """In the style of YOLO: a pyramid of pools, a path back up, and boxes decoded on three grids."""

    def __init__(self, width: int = 32, classes: int = 80) -> None:
        super().__init__()
        widths = [width << level for level in range(5)]
        self.stem = unit(3, width, 3, 2, nn.SiLU)
        steps = zip(widths, widths[1:], (1, 2, 2, 1))
        self.stages = nn.ModuleList(nn.Sequential(unit(a, b, 3, 2, nn.SiLU), CrossStage(b, b, n)) for a, b, n in steps)
        self.pyramid = unit(4 * widths[-1], widths[-1], 1, then=nn.SiLU)
        self.merges = nn.ModuleList(CrossStage(3 * n, n, 1) for n in widths[-2:1:-1])
        self.heads = nn.ModuleList(
            nn.Sequential(unit(n, 128, then=nn.SiLU), nn.Conv2d(128, 4 + classes, 1)) for n in widths[:1:-1]
        )

    def forward(self, x: Tensor) -> Tensor:
        levels = [self.stem(x)]
        for stage in self.stages:
            levels.append(stage(levels[-1]))
        pooled = [levels[-1]]
        for _ in range(3):
            pooled.append(F.max_pool2d(pooled[-1], 5, 1, 2))
        features = [self.pyramid(torch.cat(pooled, 1))]
        for merge, level in zip(self.merges, levels[-2::-1]):
            features.append(merge(torch.cat([F.interpolate(features[-1], scale_factor=2.0), level], 1)))
        return torch.cat([self.decoded(head(each)) for head, each in zip(self.heads, features)], 1)

    @staticmethod
    def decoded(cells: Tensor) -> Tensor:
        found, (rows, columns) = cells.permute(0, 2, 3, 1).sigmoid(), cells.shape[2:]
        y, x = (torch.arange(count, device=cells.device).to(cells.dtype) / count for count in (rows, columns))
        grid = torch.stack([x[None].expand(rows, -1), y[:, None].expand(-1, columns)], -1)
        return torch.cat([found[..., :2] + grid, found[..., 2:4] ** 2, found[..., 4:]], -1).flatten(1, 2)


class SuperResolver(nn.Module):
    """Residual pairs of layers, two pixel shuffles, and the enlarged image added."""

    def __init__(self, width: int = 64, pairs: int = 8) -> None:
        super().__init__()

        def layer(channels: int, filters: int) -> nn.Module:
            return nn.Conv2d(channels, filters, 3, padding=1)

        self.first = layer(3, width)
        self.pairs = nn.ModuleList(
            nn.Sequential(layer(width, width), nn.PReLU(width), layer(width, width)) for _ in range(pairs)
        )
        self.last = nn.Sequential(
            layer(width, 4 * width), nn.PixelShuffle(2), nn.LeakyReLU(0.1), layer(width, 12), nn.PixelShuffle(2)
        )

    def forward(self, image: Tensor) -> Tensor:
        x = self.first((image - 0.5) / 0.25)
        for pair in self.pairs:
            x = x + 0.1 * pair(x)
        return self.last(x) + F.interpolate(image, scale_factor=4.0, mode="bilinear")


OWN = {"unet": (UNet, 256), "detector": (Detector, 320), "super_resolver": (SuperResolver, 96)}


def classifiers() -> list[str]:
    """All of torchvision's convolutional ones."""
    from torchvision import models

    return [name for name in models.list_models(models) if not name.startswith(("vit", "swin", "maxvit"))]


def side_of(name: str) -> int:
    return OWN[name][1] if name in OWN else 299 if name == "inception_v3" else 224


def make(name: str) -> nn.Module:
    torch.manual_seed(0)
    if name in OWN:
        return OWN[name][0]()
    from torchvision import models

    if name not in models.list_models():
        import timm

        return timm.create_model(name)
    options = {"init_weights": False, "aux_logits": False} if name in ("googlenet", "inception_v3") else {}
    return models.get_model(name, **options)


def settled(model: nn.Module, images: Tensor) -> nn.Module:
    """The model for inference, with the statistics of these images, so that its values keep a usual size."""
    for norm in (each for each in model.modules() if isinstance(each, nn.BatchNorm2d)):
        norm.momentum, norm.eps = None, 0.1  # a channel that hardly varies would magnify the rounding of 16 bits
    with torch.no_grad():
        model.train()(images)
    return model.eval()
