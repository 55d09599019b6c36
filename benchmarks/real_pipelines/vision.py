"""Pipelines of computer vision: corners, edges, blobs, motion, depth and morphology."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

import schedconv as sc

from .common import BINOMIAL, Shapes, gaussian, pad, separable, shifts

SOBEL = ((-1, 1), (0, 2), (1, 1))  # offsets across the derivative, and their weights
NEAR = (-1, 0, 1)
TAN_22_5 = 0.41421356
FLOW_DAMPING = 1e-3
# Each blur takes the one before it to the next scale of an octave.
OCTAVE = (gaussian(1.52, 5), gaussian(1.23, 4), gaussian(1.55, 5), gaussian(1.95, 6))
DISPARITIES = 64


def _sobel_in_torch(image: Tensor) -> tuple[Tensor, Tensor]:
    at = shifts(image, 1)
    return sum(w * (at[d, 1] - at[d, -1]) for d, w in SOBEL), sum(w * (at[1, d] - at[-1, d]) for d, w in SOBEL)


def harris(shapes: Shapes) -> sc.Func:
    H, W = sc.sizes("H W")
    image = sc.border(sc.Input("image", (H, W), "float32"), "nearest")
    y, x = sc.axes(y=H, x=W)
    Ix, Iy, Ixx, Iyy, Ixy, Sxx, Syy, Sxy = map(sc.Func, ("Ix", "Iy", "Ixx", "Iyy", "Ixy", "Sxx", "Syy", "Sxy"))
    response = sc.Func("response")

    Ix[y, x] = sum(w * (image[y + d, x + 1] - image[y + d, x - 1]) for d, w in SOBEL) / 12
    Iy[y, x] = sum(w * (image[y + 1, x + d] - image[y - 1, x + d]) for d, w in SOBEL) / 12
    Ixx[y, x] = Ix[y, x] * Ix[y, x]
    Iyy[y, x] = Iy[y, x] * Iy[y, x]
    Ixy[y, x] = Ix[y, x] * Iy[y, x]
    for total, product in ((Sxx, Ixx), (Syy, Iyy), (Sxy, Ixy)):
        total[y, x] = sum(sc.border(product, "nearest")[y + dy, x + dx] for dy in NEAR for dx in NEAR)
    response[y, x] = Sxx[y, x] * Syy[y, x] - Sxy[y, x] ** 2 - 0.04 * (Sxx[y, x] + Syy[y, x]) ** 2
    return response


def harris_in_torch(image: Tensor) -> Tensor:
    ix, iy = (derivative / 12 for derivative in _sobel_in_torch(image))
    sxx, syy, sxy = (sum(shifts(product, 1).values()) for product in (ix * ix, iy * iy, ix * iy))
    return sxx * syy - sxy**2 - 0.04 * (sxx + syy) ** 2


def canny(shapes: Shapes) -> sc.Func:
    """The gradient's magnitude where it peaks across an edge. Hysteresis is a recurrence, and is left out."""
    H, W = sc.sizes("H W")
    image = sc.border(sc.Input("image", (H, W), "uint8"), "reflect")
    y, x = sc.axes(y=H, x=W)
    blur_x, blur, gx, gy, magnitude, edges = map(sc.Func, ("blur_x", "blur", "gx", "gy", "magnitude", "edges"))

    blur_x[y, x] = sum(w * image[y, x + k - 2] for k, w in enumerate(BINOMIAL))
    blur[y, x] = sum(w * sc.border(blur_x, "reflect")[y + k - 2, x] for k, w in enumerate(BINOMIAL))
    b = sc.border(blur, "nearest")
    gx[y, x] = b[y - 1, x + 1] - b[y - 1, x - 1] + 2 * (b[y, x + 1] - b[y, x - 1]) + b[y + 1, x + 1] - b[y + 1, x - 1]
    gy[y, x] = b[y + 1, x - 1] - b[y - 1, x - 1] + 2 * (b[y + 1, x] - b[y - 1, x]) + b[y + 1, x + 1] - b[y - 1, x + 1]
    magnitude[y, x] = sc.sqrt(gx[y, x] ** 2 + gy[y, x] ** 2)

    def rival(dy: int, dx: int) -> sc.Expr:
        m = sc.border(magnitude, "constant")
        return sc.maximum(m[y + dy, x + dx], m[y - dy, x - dx])

    diagonal = sc.select(gx[y, x] * gy[y, x] > 0, rival(1, 1), rival(1, -1))
    steep = sc.select(abs(gx[y, x]) <= TAN_22_5 * abs(gy[y, x]), rival(1, 0), diagonal)
    strongest = sc.select(abs(gy[y, x]) <= TAN_22_5 * abs(gx[y, x]), rival(0, 1), steep)
    edges[y, x] = sc.select(magnitude[y, x] >= strongest, magnitude[y, x], 0)
    return edges


def canny_in_torch(image: Tensor) -> Tensor:
    gx, gy = _sobel_in_torch(separable(pad(image.float(), 2, "reflect"), BINOMIAL))
    magnitude = torch.sqrt(gx**2 + gy**2)
    at = shifts(magnitude, 1, "constant")

    def rival(dy: int, dx: int) -> Tensor:
        return torch.maximum(at[dy, dx], at[-dy, -dx])

    diagonal = torch.where(gx * gy > 0, rival(1, 1), rival(1, -1))
    steep = torch.where(gx.abs() <= TAN_22_5 * gy.abs(), rival(1, 0), diagonal)
    strongest = torch.where(gy.abs() <= TAN_22_5 * gx.abs(), rival(0, 1), steep)
    return torch.where(magnitude >= strongest, magnitude, 0)


def lucas_kanade(shapes: Shapes) -> tuple[sc.Func, sc.Func]:
    """Dense optical flow at one scale, from windows of 5 x 5."""
    H, W = sc.sizes("H W")
    before, after = sc.Input("before", (H, W), "float32"), sc.Input("after", (H, W), "float32")
    y, x, ky, kx = sc.axes(y=H, x=W, ky=5, kx=5)
    Ix, Iy, It, determinant, u, v = map(sc.Func, ("Ix", "Iy", "It", "determinant", "u", "v"))

    frame = sc.border(before, "nearest")
    Ix[y, x] = (frame[y, x + 1] - frame[y, x - 1]) / 2
    Iy[y, x] = (frame[y + 1, x] - frame[y - 1, x]) / 2
    It[y, x] = after[y, x] - before[y, x]

    def windowed(first: sc.Func, second: sc.Func) -> sc.Expr:
        mean, at = sc.Func(f"{first.name}_{second.name}"), (y + ky - 2, x + kx - 2)
        mean[y, x] = sc.sum(sc.border(first, "constant")[at] * sc.border(second, "constant")[at], (ky, kx)) / 25
        return mean[y, x]

    xx, yy, xy = windowed(Ix, Ix) + FLOW_DAMPING, windowed(Iy, Iy) + FLOW_DAMPING, windowed(Ix, Iy)
    xt, yt = windowed(Ix, It), windowed(Iy, It)
    determinant[y, x] = xx * yy - xy * xy
    u[y, x] = (xy * yt - yy * xt) / determinant[y, x]
    v[y, x] = (xy * xt - xx * yt) / determinant[y, x]
    return u, v


def lucas_kanade_in_torch(before: Tensor, after: Tensor) -> tuple[Tensor, Tensor]:
    at = shifts(before, 1)
    ix, iy, it = (at[0, 1] - at[0, -1]) / 2, (at[1, 0] - at[-1, 0]) / 2, after - before
    products = ix * ix, iy * iy, ix * iy, ix * it, iy * it
    xx, yy, xy, xt, yt = (F.avg_pool2d(product[None], 5, 1, 2)[0] for product in products)
    xx, yy = xx + FLOW_DAMPING, yy + FLOW_DAMPING
    determinant = xx * yy - xy * xy
    return (xy * yt - yy * xt) / determinant, (xy * xt - xx * yt) / determinant


def difference_of_gaussians(shapes: Shapes) -> tuple[sc.Func, ...]:
    """Three bands of an octave, as SIFT searches them."""
    H, W = sc.sizes("H W")
    y, x = sc.axes(y=H, x=W)
    scales = [sc.Input("image", (H, W), "float32")]
    for number, weights in enumerate(OCTAVE):
        rows, blur, radius = sc.Func(f"rows{number}"), sc.Func(f"blur{number}"), len(weights) // 2
        rows[y, x] = sum(w * sc.border(scales[-1], "reflect")[y, x + k] for k, w in enumerate(weights, -radius))
        blur[y, x] = sum(w * sc.border(rows, "reflect")[y + k, x] for k, w in enumerate(weights, -radius))
        scales.append(blur)
    bands = tuple(sc.Func(f"band{number}") for number in range(len(OCTAVE) - 1))
    for band, fine, coarse in zip(bands, scales[1:], scales[2:]):
        band[y, x] = coarse[y, x] - fine[y, x]
    return bands


def difference_of_gaussians_in_torch(image: Tensor) -> tuple[Tensor, ...]:
    scales = [image]
    for weights in OCTAVE:
        scales.append(separable(pad(scales[-1], len(weights) // 2, "reflect"), weights))
    return tuple(coarse - fine for fine, coarse in pairwise(scales[1:]))


def top_hat(shapes: Shapes) -> sc.Func:
    """A micrograph less its opening by a square of 15 x 15, which leaves the small bright things."""
    H, W = sc.sizes("H W")
    image = sc.Input("image", (H, W), "uint16")
    y, x, k = sc.axes(y=H, x=W, k=15)
    erode_x, eroded, dilate_x, opened, spots = map(sc.Func, ("erode_x", "eroded", "dilate_x", "opened", "spots"))

    erode_x[y, x] = sc.min(sc.border(image, "nearest")[y, x + k - 7], k)
    eroded[y, x] = sc.min(sc.border(erode_x, "nearest")[y + k - 7, x], k)
    dilate_x[y, x] = sc.max(sc.border(eroded, "nearest")[y, x + k - 7], k)
    opened[y, x] = sc.max(sc.border(dilate_x, "nearest")[y + k - 7, x], k)
    spots[y, x] = sc.cast(image[y, x] - opened[y, x], "uint16")
    return spots


def top_hat_in_torch(image: Tensor) -> Tensor:
    def dilated(plane: Tensor) -> Tensor:
        return F.max_pool2d(F.max_pool2d(plane, (1, 15), 1, (0, 7)), (15, 1), 1, (7, 0))

    plane = image.float()[None]  # pooling on a GPU takes only floats
    return (plane - dilated(-dilated(-plane)))[0].to(torch.uint16)


def block_matching(shapes: Shapes) -> sc.Func:
    """For each pixel of a stereo pair, the disparity with the least sum of absolute differences over 9 x 9."""
    left, right = sc.Input("left", shapes["left"], "uint8"), sc.Input("right", shapes["right"], "uint8")
    d, y, x, k = sc.axes(d=DISPARITIES, y=left.shape[0], x=left.shape[1], k=9)
    difference, rows, cost, best, disparity = map(sc.Func, ("difference", "rows", "cost", "best", "disparity"))

    difference[d, y, x] = abs(left[y, x] - sc.border(right, "constant")[y, x - d])
    rows[d, y, x] = sc.sum(sc.border(difference, "constant")[d, y, x + k - 4], k)
    cost[d, y, x] = sc.sum(sc.border(rows, "constant")[d, y + k - 4, x], k)
    # There is no argmin, so the disparity rides in the low bits of its cost.
    best[y, x] = sc.min(cost[d, y, x] * DISPARITIES + d, d)
    disparity[y, x] = sc.cast(best[y, x] % DISPARITIES, "uint8")
    return disparity


def block_matching_in_torch(left: Tensor, right: Tensor) -> Tensor:
    shifted = F.pad(right, (DISPARITIES - 1, 0)).unfold(1, left.shape[1], 1).transpose(0, 1).flip(0)
    difference = (left.short() - shifted.short()).abs()
    return separable(pad(difference, 4, "constant"), [1] * 9).argmin(0).to(torch.uint8)
