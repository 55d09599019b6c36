"""Measures of image quality."""

from torch import Tensor

import schedconv as sc

from .common import Shapes, separable

C1, C2 = 0.01**2, 0.03**2


def ssim(shapes: Shapes) -> sc.Func:
    """The structural similarity of two batches of planes, wherever the window of 11 x 11 fits."""
    N, H, W = sc.sizes("N H W")
    first, second = sc.Input("first", (N, H, W), "float32"), sc.Input("second", (N, H, W), "float32")
    weights = sc.Input("weights", (11,), "float32")
    n, row, column, y, x, k = sc.axes(n=N, row=H, column=W, y=H - 10, x=W - 10, k=11)

    def product(a: sc.Input, b: sc.Input) -> sc.Func:
        func = sc.Func(f"{a.name}_{b.name}")
        func[n, row, column] = a[n, row, column] * b[n, row, column]
        return func

    def mean(tensor: sc.Tensor) -> sc.Expr:
        rows, blur = sc.Func(f"rows_{tensor.name}"), sc.Func(f"mean_{tensor.name}")
        rows[n, row, x] = sc.sum(weights[k] * tensor[n, row, x + k], k)
        blur[n, y, x] = sc.sum(weights[k] * rows[n, y + k, x], k)
        return blur[n, y, x]

    variances, covariance, similarity = map(sc.Func, ("variances", "covariance", "similarity"))
    a, b = mean(first), mean(second)
    variances[n, y, x] = mean(product(first, first)) - a * a + mean(product(second, second)) - b * b
    covariance[n, y, x] = mean(product(first, second)) - a * b
    luminance = (2 * a * b + C1) / (a * a + b * b + C1)
    similarity[n, y, x] = luminance * (2 * covariance[n, y, x] + C2) / (variances[n, y, x] + C2)
    return similarity


def ssim_in_torch(first: Tensor, second: Tensor, weights: Tensor) -> Tensor:
    planes = first, second, first * first, second * second, first * second
    a, b, aa, bb, ab = (separable(plane, weights) for plane in planes)
    luminance = (2 * a * b + C1) / (a * a + b * b + C1)
    return luminance * (2 * (ab - a * b) + C2) / (aa - a * a + bb - b * b + C2)
