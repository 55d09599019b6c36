"""Explicit time steps of partial differential equations."""

import torch
import torch.nn.functional as F
from torch import Tensor

import schedconv as sc

from .common import Shapes, shifts

REACTION_STEPS, SPREAD_U, SPREAD_V, FEED, KILL = 4, 0.16, 0.08, 0.035, 0.065
SECOND_DERIVATIVE = (-205 / 72, 8 / 5, -1 / 5, 8 / 315, -1 / 560)  # of order 8, from the centre outwards
COURANT_SQUARED = 0.16
DIFFUSION_STEPS, CONTRAST, RATE = 5, 0.1, 0.2
NEIGHBOURS = ((-1, 0), (1, 0), (0, -1), (0, 1))


def gray_scott(shapes: Shapes) -> tuple[sc.Func, sc.Func]:
    """Reaction and diffusion of two chemicals on a torus."""
    u, v = sc.Input("u", shapes["u"], "float32"), sc.Input("v", shapes["v"], "float32")
    y, x = sc.axes(y=u.shape[0], x=u.shape[1])

    def laplacian(field: sc.Input | sc.Func) -> sc.Expr:
        func, f = sc.Func(f"laplacian_{field.name}"), sc.border(field, "wrap")
        func[y, x] = f[y - 1, x] + f[y + 1, x] + f[y, x - 1] + f[y, x + 1] - 4 * f[y, x]
        return func[y, x]

    for step in range(1, REACTION_STEPS + 1):
        reaction, next_u, next_v = sc.Func(f"reaction{step}"), sc.Func(f"u{step}"), sc.Func(f"v{step}")
        reaction[y, x] = u[y, x] * v[y, x] ** 2
        next_u[y, x] = u[y, x] + SPREAD_U * laplacian(u) - reaction[y, x] + FEED * (1 - u[y, x])
        next_v[y, x] = v[y, x] + SPREAD_V * laplacian(v) + reaction[y, x] - (FEED + KILL) * v[y, x]
        u, v = next_u, next_v
    return u, v


def gray_scott_in_torch(u: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    def laplacian(f: Tensor) -> Tensor:
        return f.roll(1, 0) + f.roll(-1, 0) + f.roll(1, 1) + f.roll(-1, 1) - 4 * f

    for _ in range(REACTION_STEPS):
        reaction = u * v**2
        u = u + SPREAD_U * laplacian(u) - reaction + FEED * (1 - u)
        v = v + SPREAD_V * laplacian(v) + reaction - (FEED + KILL) * v
    return u, v


def wave_step(shapes: Shapes) -> sc.Func:
    """One step of the acoustic wave equation in a volume, with a stencil of 25 points."""
    D, H, W = sc.sizes("D H W")
    now, before, speed = (sc.Input(name, (D, H, W), "float32") for name in ("now", "before", "speed"))
    z, y, x = sc.axes(z=D, y=H, x=W)
    laplacian, after, p = sc.Func("laplacian"), sc.Func("after"), sc.border(now, "constant")

    laplacian[z, y, x] = 3 * SECOND_DERIVATIVE[0] * p[z, y, x] + sum(
        w * (p[z - r, y, x] + p[z + r, y, x] + p[z, y - r, x] + p[z, y + r, x] + p[z, y, x - r] + p[z, y, x + r])
        for r, w in enumerate(SECOND_DERIVATIVE[1:], 1)
    )
    after[z, y, x] = 2 * now[z, y, x] - before[z, y, x] + COURANT_SQUARED * speed[z, y, x] ** 2 * laplacian[z, y, x]
    return after


def wave_step_in_torch(now: Tensor, before: Tensor, speed: Tensor) -> Tensor:
    (depth, height, width), padded = now.shape, F.pad(now, (4,) * 6)

    def p(dz: int, dy: int, dx: int) -> Tensor:
        return padded[4 + dz : 4 + dz + depth, 4 + dy : 4 + dy + height, 4 + dx : 4 + dx + width]

    laplacian = 3 * SECOND_DERIVATIVE[0] * now + sum(
        w * (p(-r, 0, 0) + p(r, 0, 0) + p(0, -r, 0) + p(0, r, 0) + p(0, 0, -r) + p(0, 0, r))
        for r, w in enumerate(SECOND_DERIVATIVE[1:], 1)
    )
    return 2 * now - before + COURANT_SQUARED * speed**2 * laplacian


def perona_malik(shapes: Shapes) -> sc.Func:
    """Diffusion that slows at edges."""
    H, W = sc.sizes("H W")
    y, x = sc.axes(y=H, x=W)
    image = sc.Input("image", (H, W), "float32")
    for step in range(1, DIFFUSION_STEPS + 1):
        f, fluxes = sc.border(image, "nearest"), [sc.Func(f"{side}{step}") for side in ("up", "down", "left", "right")]
        for flux, (dy, dx) in zip(fluxes, NEIGHBOURS):
            slope = f[y + dy, x + dx] - f[y, x]
            flux[y, x] = slope * sc.exp(-((slope / CONTRAST) ** 2))
        image = sc.Func(f"image{step}")
        image[y, x] = f[y, x] + RATE * sum(flux[y, x] for flux in fluxes)
    return image


def perona_malik_in_torch(image: Tensor) -> Tensor:
    for _ in range(DIFFUSION_STEPS):
        at = shifts(image, 1)
        slopes = [at[offset] - image for offset in NEIGHBOURS]
        image = image + RATE * sum(slope * torch.exp(-((slope / CONTRAST) ** 2)) for slope in slopes)
    return image
