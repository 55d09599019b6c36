"""Matrix products, layers and schedules that the tests of tensor cores share."""

import pytest
from filters import S

import schedconv as sc
from schedconv import library, testing
from schedconv.runtime.cuda.device import card_arch

ARCHS = ("sm_90", "sm_80")  # with wgmma and bulk copies, and with mma.sync and cp.async


def factor(element, kind):
    return sc.cast(element, kind) if kind == "tf32" else element


def matmul(M=64, N=32, K=64, kinds=("float16", "float16"), turned=False):
    """The right matrix is (N, K), or if `turned` (K, N)."""
    i, j, k = sc.axes(i=M, j=N, k=K)
    dtypes = ["float32" if kind == "tf32" else kind for kind in kinds]
    left, right = sc.Input("left", (M, K), dtypes[0]), sc.Input("right", (K, N) if turned else (N, K), dtypes[1])
    product = sc.Func("product")
    product[i, j] = sc.sum(factor(left[i, k], kinds[0]) * factor(right[k, j] if turned else right[j, k], kinds[1]), k)
    return product


def laid_out(M, N, K, layout, dtype="float16"):
    """A "T" in the layout says that the matrix has k first."""
    i, j, k = sc.axes(i=M, j=N, k=K)
    places = [(k, row) if letter == "T" else (row, k) for row, letter in zip((i, j), layout)]
    left, right = (sc.Input(name, [a.extent for a in at], dtype)[at] for name, at in zip(("left", "right"), places))
    product = sc.Func("product")
    product[i, j] = sc.sum(left * right, k)
    return product


def gram(rows, columns, dtype="float16"):
    a, (i, j, k), func = sc.Input("a", (rows, columns), dtype), sc.axes(i=columns, j=columns, k=rows), sc.Func("gram")
    func[i, j] = sc.sum(a[k, i] * a[k, j], k)
    return func


def filter_gradient(shape, channels, filters, taps=3, stride=1, dtype="float16"):
    N, H, W = shape
    image = sc.Input("image", (N, H * stride, W * stride, channels), dtype)
    g, p, gradient = sc.Input("g", (*shape, filters), dtype), sc.border(image, "constant"), sc.Func("gradient")
    f, ky, kx, c, n, y, x = sc.axes(f=filters, ky=taps, kx=taps, c=channels, n=N, y=H, x=W)
    element = p[n, y * stride + ky - taps // 2, x * stride + kx - taps // 2, c]
    gradient[f, ky, kx, c] = sc.sum(g[n, y, x, f] * element, (n, y, x))
    return gradient


def layer(channels, filters, taps=3, shape=(1, 13, 13), groups=1, dtype="float16", **options):
    image = sc.Input("image", (*shape, channels), dtype)
    weights = sc.Input("weights", (filters, taps, taps, channels // groups), dtype)
    options = {"padding": taps // 2, "then": lambda total: sc.cast(library.relu(total), "float16")} | options
    bias = sc.Input("bias", (filters,), "float32")
    return library.conv_layer(image, weights, bias, groups=groups, layout="NHWC", **options)


def patches(f=16, k="c", y=8, x=8, **options):
    return (
        S.tile(y=y, x=x, f=f).tensorize(("y", "x"), "f", k, **options)
        .stage("weights", "global").stage("weights", "shared", copy="bulk").stage("image", "shared", copy="bulk")
    )  # fmt: skip


def check(func, schedule, device, arch, inputs=None):
    skip_unless_runs(device, arch)
    testing.check(func, schedule, inputs, device=device, arch=arch, tolerance=0)


def skip_unless_runs(device, arch):
    if device == "cuda" and card_arch() != arch and (arch == "sm_90" or card_arch() == "sm_75"):
        pytest.skip(f"a kernel for the tensor cores of {arch} does not run on {card_arch()}")


# Three schedules written out in the loop directives that `tensorize` stands for.
FEW_CHANNELS = (
    S.split("y", 8, outer="yb").split("x", 8, outer="xb").blocks("n", "yb", "xb")
    .persist().split("turn", 2, inner="group").threads("group")
    .split("y", 8, outer="py").split("x", 8, outer="px").fuse("y", "x", into="pixel")
    .split("f", 2, inner="e").split("f", 4, inner="run").split("f", 4, inner="quad")
    .fuse("f", "run", "quad", "e", into="column")
    .split("c", 16, outer="c16").reorder("turn", "ky", "kx", "c16", "py", "px").unroll("ky", "kx", "c16")
    .mma("pixel", "column", "c")
    .stage("weights", "global", gather=("ky", "kx", "column", "c16", "c")).stage("weights", "shared", copy="bulk")
    .stage("bias", "registers", gather=("column",))
    .stage("image", "shared", at="turn", per="group", copy="bulk").pipeline("turn", 2)
)  # fmt: skip
MANY_CHANNELS = (
    S.split("y", 3, outer="yb").split("x", 13, outer="xb").fuse("y", "x", into="pixel", pitch=15)
    .split("f", 64, outer="group").split("group", 1, outer="fb")
    .split("f", 2, inner="e").split("f", 2, inner="half").split("f", 4, inner="quad")
    .fuse("f", "half", "quad", "e", into="row")
    .split("c", 32, outer="chunk").split("c", 16, outer="c16")
    .blocks("n", "yb", "xb", "fb").threads("group").reorder("chunk", "ky", "kx", "c16").unroll("ky", "kx", "c16")
    .mma("row", "pixel", "c")
    .stage("image", "shared", at="chunk", copy="bulk").pipeline("chunk", 2)
    .stage("weights", "global", gather=("ky", "kx", "fb", "group", "row", "chunk", "c16", "c"))
    .stage("weights", "shared", at="kx", per="group", copy="bulk").pipeline("kx", 4)
)  # fmt: skip
GATHERED = (
    S.split("y", 8, outer="yb").split("x", 16, outer="xb").blocks("n", "yb", "xb")
    .fuse("y", "x", into="pixel").split("pixel", 64, outer="group").threads("group")
    .fuse("ky", "kx", "c", into="k").split("k", 16, outer="k16").unroll("k16").mma("pixel", "f", "k")
    .stage("weights", "global", gather=("f", "k16", "k")).stage("weights", "shared", copy="async")
    .stage("image", "shared").stage("image", "shared", gather=("pixel", "k16", "k"), per="group")
)  # fmt: skip
