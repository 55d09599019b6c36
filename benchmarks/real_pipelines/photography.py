"""Pipelines of computational photography, several of them after the apps that come with Halide."""

import torch
import torch.nn.functional as F
from torch import Tensor

import schedconv as sc

from .common import BINOMIAL, Shapes, gaussian, pad, separable, shifts

PATCH_FALLOFF = -1 / (0.12**2 * 7 * 7)
INTERPOLATION_LEVELS, BLEND_LEVELS, CHAIN_LENGTH = 8, 5, 16
CHAIN_WEIGHTS = {(dy, dx): (dy + 3) * (dx + 3) / 225 for dy in range(-2, 3) for dx in range(-2, 3)}
UNSHARP_WEIGHTS = gaussian(1.5, 3)
SPACE_FALLOFF, RANGE_FALLOFF = -1 / (2 * 2.0**2), -1 / (2 * 40.0**2)
GUIDE_RADIUS, GUIDE_EPSILON = 8, 0.01


def non_local_means(shapes: Shapes) -> sc.Func:
    H, W = sc.sizes("H W")
    image = sc.border(sc.Input("image", (3, H, W), "float32"), "nearest")
    c, y, x, dy, dx, k = sc.axes(c=3, y=H, x=W, dy=7, dx=7, k=7)
    difference, blur_y, blur, weight = map(sc.Func, ("difference", "blur_y", "blur", "weight"))
    total, norm, denoised = map(sc.Func, ("total", "norm", "denoised"))

    difference[dy, dx, y, x] = sc.sum((image[c, y, x] - image[c, y + dy - 3, x + dx - 3]) ** 2, c)
    blur_y[dy, dx, y, x] = sc.sum(sc.border(difference, "nearest")[dy, dx, y + k - 3, x], k)
    blur[dy, dx, y, x] = sc.sum(sc.border(blur_y, "nearest")[dy, dx, y, x + k - 3], k)
    weight[dy, dx, y, x] = sc.exp(blur[dy, dx, y, x] * PATCH_FALLOFF)
    total[c, y, x] = sc.sum(weight[dy, dx, y, x] * image[c, y + dy - 3, x + dx - 3], (dy, dx))
    norm[y, x] = sc.sum(weight[dy, dx, y, x], (dy, dx))
    denoised[c, y, x] = sc.minimum(sc.maximum(total[c, y, x] / norm[y, x], 0), 1)
    return denoised


def non_local_means_in_torch(image: Tensor) -> Tensor:
    _, height, width = image.shape
    shifted = pad(image, 3).unfold(1, height, 1).unfold(2, width, 1)
    difference = ((image[:, None, None] - shifted) ** 2).sum(0).flatten(0, 1)
    weight = torch.exp(separable(pad(difference, 3), [1.0] * 7) * PATCH_FALLOFF).unflatten(0, (7, 7))
    return ((weight * shifted).sum((1, 2)) / weight.sum((0, 1))).clamp(0, 1)


def pyramid_interpolation(shapes: Shapes) -> sc.Func:
    """Fills in an image where its alpha is low, from ever coarser copies."""
    H, W = sc.sizes("H W")
    image = sc.Input("image", (4, H, W), "float32")
    c, rgb, y, x = sc.axes(c=4, rgb=3, y=H, x=W)
    down = [sc.Func("premultiplied")]
    down[0][c, y, x] = sc.select(c < 3, image[c, y, x] * image[3, y, x], image[3, y, x])

    for level in range(1, INTERPOLATION_LEVELS):
        _, fine_y, fine_x = down[-1].axes
        y, x = sc.axes(y=(fine_y.extent + 1) // 2, x=(fine_x.extent + 1) // 2)
        down_x, down_y = sc.Func(f"down_x{level}"), sc.Func(f"down{level}")
        f = sc.border(down[-1], "nearest")
        down_x[c, fine_y, x] = (f[c, fine_y, 2 * x - 1] + 2 * f[c, fine_y, 2 * x] + f[c, fine_y, 2 * x + 1]) / 4
        f = sc.border(down_x, "nearest")
        down_y[c, y, x] = (f[c, 2 * y - 1, x] + 2 * f[c, 2 * y, x] + f[c, 2 * y + 1, x]) / 4
        down.append(down_y)

    filled = down[-1]
    for level in reversed(range(INTERPOLATION_LEVELS - 1)):
        (_, y, x), coarse_y = down[level].axes, filled.axes[1]
        up_x, up = sc.Func(f"up_x{level}"), sc.Func(f"up{level}")
        f = sc.border(filled, "nearest")
        up_x[c, coarse_y, x] = (f[c, coarse_y, x // 2] + f[c, coarse_y, (x + 1) // 2]) / 2
        f = sc.border(up_x, "nearest")
        up[c, y, x] = (f[c, y // 2, x] + f[c, (y + 1) // 2, x]) / 2
        filled = sc.Func(f"filled{level}")
        filled[c, y, x] = down[level][c, y, x] + (1 - down[level][3, y, x]) * up[c, y, x]

    normalized = sc.Func("normalized")
    normalized[rgb, y, x] = filled[rgb, y, x] / filled[3, y, x]
    return normalized


def pyramid_interpolation_in_torch(image: Tensor) -> Tensor:
    down = [torch.cat([image[:3] * image[3], image[3:]])]
    for _ in range(1, INTERPOLATION_LEVELS):
        down.append(separable(pad(down[-1], 1), (0.25, 0.5, 0.25), stride=2))
    filled = down[-1]
    for fine in reversed(down[:-1]):
        padded = F.pad(filled[None], (0, 1, 0, 1), "replicate")
        size = [2 * length - 1 for length in padded.shape[2:]]
        up = F.interpolate(padded, size, mode="bilinear", align_corners=True)
        filled = fine + (1 - fine[3]) * up[0, :, : fine.shape[1], : fine.shape[2]]
    return filled[:3] / filled[3]


def stencil_chain(shapes: Shapes) -> sc.Func:
    H, W = sc.sizes("H W")
    y, x = sc.axes(y=H, x=W)
    stage = sc.Input("image", (H, W), "float32")
    for number in range(CHAIN_LENGTH):
        previous, stage = sc.border(stage, "nearest"), sc.Func(f"stage{number}")
        stage[y, x] = sum(weight * previous[y + dy, x + dx] for (dy, dx), weight in CHAIN_WEIGHTS.items())
    return stage


def stencil_chain_in_torch(image: Tensor) -> Tensor:
    for _ in range(CHAIN_LENGTH):
        at = shifts(image, 2)
        image = sum(weight * at[offset] for offset, weight in CHAIN_WEIGHTS.items())
    return image


def unsharp_mask(shapes: Shapes) -> sc.Func:
    """Sharpens the luminance, and scales the colours to match."""
    H, W = sc.sizes("H W")
    image = sc.Input("image", (H, W, 3), "float32")
    y, x, c = sc.axes(y=H, x=W, c=3)
    gray, blur_x, blur, sharp, ratio, result = map(sc.Func, ("gray", "blur_x", "blur", "sharp", "ratio", "result"))

    gray[y, x] = 0.299 * image[y, x, 0] + 0.587 * image[y, x, 1] + 0.114 * image[y, x, 2]
    blur_x[y, x] = sum(w * sc.border(gray, "nearest")[y, x + k - 3] for k, w in enumerate(UNSHARP_WEIGHTS))
    blur[y, x] = sum(w * sc.border(blur_x, "nearest")[y + k - 3, x] for k, w in enumerate(UNSHARP_WEIGHTS))
    sharp[y, x] = 2 * gray[y, x] - blur[y, x]
    ratio[y, x] = sharp[y, x] / gray[y, x]
    result[y, x, c] = ratio[y, x] * image[y, x, c]
    return result


def unsharp_mask_in_torch(image: Tensor) -> Tensor:
    gray = 0.299 * image[..., 0] + 0.587 * image[..., 1] + 0.114 * image[..., 2]
    sharp = 2 * gray - separable(pad(gray, 3), UNSHARP_WEIGHTS)
    return (sharp / gray)[..., None] * image


def camera_pipe(shapes: Shapes) -> sc.Func:
    """From a GRBG mosaic to 8-bit colour: hot-pixel suppression, demosaicking, a colour matrix and gamma."""
    H, W = sc.sizes("H W")
    raw = sc.border(sc.Input("raw", (H, W), "uint16"), "mirror")
    matrix = sc.Input("colour_weights", (3, 3), "float32")
    y, x, c = sc.axes(y=H // 2 * 2, x=W // 2 * 2, c=3)
    i, j = sc.axes(i=H // 2, j=W // 2)

    denoised = sc.Func("denoised")
    brightest = sc.maximum(sc.maximum(raw[y - 2, x], raw[y + 2, x]), sc.maximum(raw[y, x - 2], raw[y, x + 2]))
    denoised[y, x] = sc.minimum(raw[y, x], brightest)

    def quarter(name: str, value: sc.Expr) -> sc.Tensor:
        func = sc.Func(name)
        func[i, j] = sc.cast(value, "int32")
        return sc.border(func, "nearest")

    def along_edge(left: sc.Expr, right: sc.Expr, above: sc.Expr, below: sc.Expr) -> sc.Expr:
        return sc.select(abs(left - right) < abs(above - below), left + right, above + below) // 2

    def interleaved(name: str, *sites: sc.Tensor) -> sc.Func:
        func, (a, b, c, d) = sc.Func(name), (site[y // 2, x // 2] for site in sites)
        func[y, x] = sc.select(y % 2 == 0, sc.select(x % 2 == 0, a, b), sc.select(x % 2 == 0, c, d))
        return func

    gr, r = quarter("gr", denoised[2 * i, 2 * j]), quarter("r", denoised[2 * i, 2 * j + 1])
    b, gb = quarter("b", denoised[2 * i + 1, 2 * j]), quarter("gb", denoised[2 * i + 1, 2 * j + 1])
    g_r = quarter("g_r", along_edge(gr[i, j], gr[i, j + 1], gb[i - 1, j], gb[i, j]))
    g_b = quarter("g_b", along_edge(gb[i, j - 1], gb[i, j], gr[i, j], gr[i + 1, j]))
    # Differences from green vary slowly, so they interpolate with less fringing than red and blue do.
    dr, db = quarter("dr", r[i, j] - g_r[i, j]), quarter("db", b[i, j] - g_b[i, j])
    r_gr = quarter("r_gr", gr[i, j] + (dr[i, j - 1] + dr[i, j]) // 2)
    r_gb = quarter("r_gb", gb[i, j] + (dr[i, j] + dr[i + 1, j]) // 2)
    r_b = quarter("r_b", g_b[i, j] + (dr[i, j - 1] + dr[i, j] + dr[i + 1, j - 1] + dr[i + 1, j]) // 4)
    b_gr = quarter("b_gr", gr[i, j] + (db[i - 1, j] + db[i, j]) // 2)
    b_gb = quarter("b_gb", gb[i, j] + (db[i, j] + db[i, j + 1]) // 2)
    b_r = quarter("b_r", g_r[i, j] + (db[i - 1, j] + db[i - 1, j + 1] + db[i, j] + db[i, j + 1]) // 4)
    red, green = interleaved("red", r_gr, r, r_b, r_gb), interleaved("green", gr, g_r, g_b, gb)
    blue = interleaved("blue", b_gr, b_r, b, b_gb)

    corrected, picture = sc.Func("corrected"), sc.Func("picture")
    corrected[y, x, c] = (matrix[c, 0] * red[y, x] + matrix[c, 1] * green[y, x] + matrix[c, 2] * blue[y, x]) / 65535
    picture[y, x, c] = sc.cast(255 * sc.maximum(corrected[y, x, c], 0) ** (1 / 2.2), "uint8", saturate=True)
    return picture


def camera_pipe_in_torch(raw: Tensor, colour_weights: Tensor) -> Tensor:
    def along_edge(left: Tensor, right: Tensor, above: Tensor, below: Tensor) -> Tensor:
        return torch.where((left - right).abs() < (above - below).abs(), left + right, above + below) >> 1

    def interleaved(*sites: Tensor) -> Tensor:
        return F.pixel_shuffle(torch.stack(sites), 2)[0, ..., None]

    at = shifts(raw.int(), 2, "mirror")
    brightest = torch.maximum(torch.maximum(at[-2, 0], at[2, 0]), torch.maximum(at[0, -2], at[0, 2]))
    denoised = torch.minimum(at[0, 0], brightest)[: raw.shape[0] // 2 * 2, : raw.shape[1] // 2 * 2]
    gr, r = shifts(denoised[::2, ::2], 1), denoised[::2, 1::2]
    b, gb = denoised[1::2, ::2], shifts(denoised[1::2, 1::2], 1)
    g_r = along_edge(gr[0, 0], gr[0, 1], gb[-1, 0], gb[0, 0])
    g_b = along_edge(gb[0, -1], gb[0, 0], gr[0, 0], gr[1, 0])
    dr, db = shifts(r - g_r, 1), shifts(b - g_b, 1)
    r_gr, r_gb = gr[0, 0] + ((dr[0, -1] + dr[0, 0]) >> 1), gb[0, 0] + ((dr[0, 0] + dr[1, 0]) >> 1)
    b_gr, b_gb = gr[0, 0] + ((db[-1, 0] + db[0, 0]) >> 1), gb[0, 0] + ((db[0, 0] + db[0, 1]) >> 1)
    r_b = g_b + ((dr[0, -1] + dr[0, 0] + dr[1, -1] + dr[1, 0]) >> 2)
    b_r = g_r + ((db[-1, 0] + db[-1, 1] + db[0, 0] + db[0, 1]) >> 2)
    red, green = interleaved(r_gr, r, r_b, r_gb), interleaved(gr[0, 0], g_r, g_b, gb[0, 0])
    blue = interleaved(b_gr, b_r, b, b_gb)
    corrected = (colour_weights[:, 0] * red + colour_weights[:, 1] * green + colour_weights[:, 2] * blue) / 65535
    return (255 * corrected.clamp(0, 1) ** (1 / 2.2)).round().to(torch.uint8)


def bilateral_filter(shapes: Shapes) -> sc.Func:
    H, W = sc.sizes("H W")
    image = sc.Input("image", (H, W, 3), "uint8")
    y, x, c, ky, kx = sc.axes(y=H, x=W, c=3, ky=7, kx=7)
    colour, distance, weight, total, norm = map(sc.Func, ("colour", "distance", "weight", "total", "norm"))
    smooth = sc.Func("smooth")

    colour[y, x, c] = sc.cast(image[y, x, c], "float32")
    neighbour = sc.border(colour, "nearest")[y + ky - 3, x + kx - 3, c]
    distance[y, x, ky, kx] = sc.sum((neighbour - colour[y, x, c]) ** 2, c)
    space = (ky - 3) ** 2 + (kx - 3) ** 2
    weight[y, x, ky, kx] = sc.exp(SPACE_FALLOFF * space + RANGE_FALLOFF * distance[y, x, ky, kx])
    total[y, x, c] = sc.sum(weight[y, x, ky, kx] * neighbour, (ky, kx))
    norm[y, x] = sc.sum(weight[y, x, ky, kx], (ky, kx))
    smooth[y, x, c] = sc.cast(total[y, x, c] / norm[y, x], "uint8", saturate=True)
    return smooth


def bilateral_filter_in_torch(image: Tensor) -> Tensor:
    colour, total, norm = image.permute(2, 0, 1).float(), 0, 0
    for (dy, dx), neighbour in shifts(colour, 3).items():
        weight = torch.exp(SPACE_FALLOFF * (dy * dy + dx * dx) + RANGE_FALLOFF * ((neighbour - colour) ** 2).sum(0))
        total, norm = total + weight * neighbour, norm + weight
    return (total / norm).round().to(torch.uint8).permute(1, 2, 0).contiguous()


def guided_filter(shapes: Shapes) -> sc.Func:
    H, W = sc.sizes("H W")
    guide, source = sc.Input("guide", (H, W), "float32"), sc.Input("source", (H, W), "float32")
    side = 2 * GUIDE_RADIUS + 1
    y, x, k = sc.axes(y=H, x=W, k=side)

    def mean(tensor: sc.Input | sc.Func) -> sc.Func:
        rows, box = sc.Func(f"rows_{tensor.name}"), sc.Func(f"mean_{tensor.name}")
        rows[y, x] = sc.sum(sc.border(tensor, "reflect")[y, x + k - GUIDE_RADIUS], k) / side
        box[y, x] = sc.sum(sc.border(rows, "reflect")[y + k - GUIDE_RADIUS, x], k) / side
        return box

    square, product, a, b, filtered = map(sc.Func, ("square", "product", "a", "b", "filtered"))
    square[y, x] = guide[y, x] * guide[y, x]
    product[y, x] = guide[y, x] * source[y, x]
    mean_guide, mean_source = mean(guide)[y, x], mean(source)[y, x]
    variance = mean(square)[y, x] - mean_guide * mean_guide
    a[y, x] = (mean(product)[y, x] - mean_guide * mean_source) / (variance + GUIDE_EPSILON)
    b[y, x] = mean_source - a[y, x] * mean_guide
    filtered[y, x] = mean(a)[y, x] * guide[y, x] + mean(b)[y, x]
    return filtered


def guided_filter_in_torch(guide: Tensor, source: Tensor) -> Tensor:
    def means(*planes: Tensor) -> Tensor:
        padded, side = pad(torch.stack(planes), GUIDE_RADIUS, "reflect"), 2 * GUIDE_RADIUS + 1
        return F.avg_pool2d(F.avg_pool2d(padded, (1, side), 1), (side, 1), 1)

    mean_guide, mean_source, square, product = means(guide, source, guide * guide, guide * source)
    a = (product - mean_guide * mean_source) / (square - mean_guide * mean_guide + GUIDE_EPSILON)
    mean_a, mean_b = means(a, mean_source - a * mean_guide)
    return mean_a * guide + mean_b


def laplacian_blend(shapes: Shapes) -> sc.Func:
    """Mixes two images band by band, under a mask that is blurred to suit each band."""

    def pyramid(name: str) -> list[sc.Input | sc.Func]:
        levels = [sc.Input(name, shapes[name], "float32")]
        for level in range(1, BLEND_LEVELS):
            (channels, height, width), fine = levels[-1].shape, sc.border(levels[-1], "mirror")
            c, row, y, x = sc.axes(c=channels, row=height, y=(height + 1) // 2, x=(width + 1) // 2)
            rows, coarse = sc.Func(f"{name}_rows{level}"), sc.Func(f"{name}{level}")
            rows[c, row, x] = sum(w * fine[c, row, 2 * x + k - 2] for k, w in enumerate(BINOMIAL))
            coarse[c, y, x] = sum(w * sc.border(rows, "mirror")[c, 2 * y + k - 2, x] for k, w in enumerate(BINOMIAL))
            levels.append(coarse)
        return levels

    def enlarged(coarse: sc.Func, c: sc.Axis, y: sc.Axis, x: sc.Axis) -> sc.Expr:
        rows, fine, row = sc.Func(f"{coarse.name}_up_x"), sc.Func(f"{coarse.name}_up"), coarse.axes[1]
        f = sc.border(coarse, "nearest")
        rows[c, row, x] = 0.75 * f[c, row, x // 2] + 0.25 * f[c, row, x // 2 - 1 + 2 * (x % 2)]
        f = sc.border(rows, "nearest")
        fine[c, y, x] = 0.75 * f[c, y // 2, x] + 0.25 * f[c, y // 2 - 1 + 2 * (y % 2), x]
        return fine[c, y, x]

    left, right, mask = pyramid("left"), pyramid("right"), pyramid("mask")
    blend = None
    for level in reversed(range(BLEND_LEVELS)):
        c, y, x = sc.axes(**dict(zip("cyx", left[level].shape)))
        a, b, share = left[level][c, y, x], right[level][c, y, x], mask[level][0, y, x]
        coarser, blend = blend, sc.Func(f"blend{level}")
        if coarser is None:
            blend[c, y, x] = share * a + (1 - share) * b
        else:
            band = sc.Func(f"band{level}")
            a, b = a - enlarged(left[level + 1], c, y, x), b - enlarged(right[level + 1], c, y, x)
            band[c, y, x] = share * a + (1 - share) * b
            blend[c, y, x] = band[c, y, x] + enlarged(coarser, c, y, x)
    return blend


def laplacian_blend_in_torch(left: Tensor, right: Tensor, mask: Tensor) -> Tensor:
    def enlarged(coarse: Tensor, like: Tensor) -> Tensor:
        return F.interpolate(coarse[None], scale_factor=2, mode="bilinear")[0, :, : like.shape[1], : like.shape[2]]

    levels = [[left, right, mask]]
    for _ in range(1, BLEND_LEVELS):
        levels.append([separable(pad(fine, 2, "mirror"), BINOMIAL, stride=2) for fine in levels[-1]])
    a, b, share = levels[-1]
    blend = share * a + (1 - share) * b
    for level in reversed(range(BLEND_LEVELS - 1)):
        (a, b, share), (coarse_a, coarse_b, _) = levels[level], levels[level + 1]
        blend = share * (a - enlarged(coarse_a, a)) + (1 - share) * (b - enlarged(coarse_b, b)) + enlarged(blend, a)
    return blend
