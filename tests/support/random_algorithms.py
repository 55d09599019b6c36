"""Draws pipelines of stencils, layers and pointwise steps, on whole numbers small enough to stay exact."""

from hypothesis import strategies as st

import schedconv as sc

MODES = ("constant", "reflect", "wrap", "nearest", "mirror")
TYPES = (
    "float32",
    "float32",
    "uint8",
    "float16",
    "int32",
    "float64",
    "int16",
    "int64",
    "float32",
    "bool",
    "uint32",
    "bfloat16",
)


class Builder:
    def __init__(self, below, lookups=False):
        """`below(n)` draws one of 0 to n - 1."""
        self.below, self.count, self.lookups = below, 0, lookups

    def pick(self, *choices):
        return choices[self.below(len(choices))]

    def name(self, stem):
        self.count += 1
        return f"{stem}{self.count}"

    def weight_type(self, source, *choices):
        """An unsigned value may have wrapped, and is then too large for a float to hold exactly."""
        choice = self.pick(*choices)
        return "int8" if source.dtype in ("uint32", "uint64") else choice

    def bordered(self, tensor):
        modes = self.pick(*MODES) if self.pick(True, False) else [self.pick(*MODES) for _ in tensor.shape]
        return sc.border(tensor, modes, self.pick(0, 0, 1))

    def axes(self, extents):
        return sc.axes(**dict(zip("nzyx"[-len(extents) :], extents)))

    def define(self, axes, value):
        func = sc.Func(self.name("f"))
        func[axes] = value
        return func

    def stencil(self, source):
        """A window on some axes, with any of stride, dilation, a flip, an off-centre origin or no border."""
        valid = self.pick(False, False, False, True) and not any(isinstance(n, int) for n in source.shape)
        plans = []
        for d, length in enumerate(source.shape):
            taps = self.pick(3, 2, 1, 4) if d >= len(source.shape) - 2 else self.pick(1, 2)
            stride, dilation = self.pick((1, 1), (1, 1), (1, 1), (2, 1), (1, 2), (1, -1), (2, 3))
            reach = (taps - 1) * abs(dilation)
            extent = (length - reach - 1) // stride + 1 if valid else (length + stride - 1) // stride
            origin = (reach if dilation < 0 else 0) - (0 if valid else self.pick(reach // 2, 0, reach + 1))
            plans.append((extent, taps, stride, dilation, origin))
        axes = self.axes([plan[0] for plan in plans])
        taps = {a.name: sc.axes(**{f"k{a.name}": plan[1]})[0] for a, plan in zip(axes, plans) if plan[1] > 1}
        at = tuple(a * s + taps.get(a.name, 0) * d + o for a, (_, _, s, d, o) in zip(axes, plans))
        element, over = (source if valid else self.bordered(source))[at], tuple(taps.values())
        kind = self.pick("weighted", "weighted", "max", "weighted", "spread")
        if kind == "weighted":
            weights = sc.Input(
                self.name("w"), [tap.extent for tap in over], self.weight_type(source, "float32", "int8")
            )
            return self.define(axes, sc.sum(element * weights[over], over))
        return self.define(
            axes, sc.max(element, over) if kind == "max" else sc.sum(element, over) - sc.min(element, over)
        )

    def channels(self, source):
        """Mixes the first axis into new channels, as a layer does."""
        axes = self.axes([self.pick(4, 3, 6), *source.shape[1:]])
        c, k = sc.axes(c=source.shape[0], k=2)
        weights = sc.Input(self.name("w"), (axes[0].extent, source.shape[0], 2), self.weight_type(source, "float32"))
        bias = sc.Input(self.name("b"), (axes[0].extent,), weights.dtype)
        at = [c, *axes[1:]]
        at[-1] = at[-1] + k - 1
        element = self.bordered(source)[tuple(at)]
        if weights.dtype == "float32" and self.pick(False, True):
            element = sc.cast(element, "tf32")
        total = sc.sum(element * weights[axes[0], c, k], (c, k))
        return self.define(axes, sc.maximum(total + bias[axes[0]], 0))

    def pointwise(self, source, first):
        axes = self.axes(source.shape)
        shifted = self.bordered(source)[tuple(axis + self.pick(0, 1, -2) for axis in axes)]
        kind = self.pick("difference", "select", "skip", "narrow", "scalar")
        if kind == "difference":
            return self.define(axes, source[axes] - shifted)
        if kind == "select":
            return self.define(axes, sc.select((axes[-1] - 3) % 4 < 2, source[axes], shifted))
        if kind == "skip":
            return self.define(axes, shifted + self.bordered(first)[axes])
        if kind == "narrow":
            return self.define(axes, sc.cast(shifted, self.pick("uint8", "float16", "int16"), saturate=True))
        return self.define(axes, shifted * sc.Input(self.name("s"), (), "int32"))

    def sibling(self, func, source):
        """Another output of the same shape, which can mostly share the kernel of `func`."""
        axes = self.axes(func.shape)
        (kx,) = sc.axes(kx=3)
        element = self.bordered(source)[(*axes[:-1], axes[-1] + kx)]
        return self.define(axes, self.pick(func[axes] * 2, sc.max(element, kx), sc.sum(element, kx) - func[axes]))

    def resample(self, source):
        axes = self.axes([*source.shape[:-1], source.shape[-1] * 2])
        if self.pick(True, False):
            return self.define(axes, self.bordered(source)[(*axes[:-1], (axes[-1] - 1) // 2)])
        return self.define(axes, source[(*axes[:-1], source.shape[-1] - 1 - axes[-1] // 2)])

    def normalise(self, source):
        """A second reduction beside the first, which is lifted into a Func of its own."""
        axes = self.axes(source.shape)
        j, k = sc.axes(j=3, k=2)
        padded = self.bordered(source)
        along = [padded[(*axes[:-1], axes[-1] + step)] for step in (j - 1, -k)]
        return self.define(axes, sc.sum(along[0], j) - sc.max(along[1], k))

    def wild(self, source, axes):
        """Whole numbers from the data, of any type, and some far outside any array."""
        value = sc.cast(source[axes], self.pick("int32", "int32", "int8", "uint8", "int64", "uint32", "uint64"))
        return self.pick(value, value * 7 - 9, value * 715827883, -value)

    def lookup(self, source):
        """Reads through data: a table, a short shift, or a warp to anywhere."""
        axes, d = self.axes(source.shape), self.below(len(source.shape))
        value, kind = self.wild(source, axes), self.pick("table", "shift", "warp", "inside", "taps", "scaled")
        if self.pick(False, False, True):
            value = self.define(axes, self.pick(value, sc.clamp(value, 0, 5)))[axes]
        near = sc.cast(sc.clamp(value, 0, 4), "int32")
        if kind == "table":
            table = sc.Input(self.name("t"), (11,), self.pick("float32", "uint8", "int16"))
            table = self.pick(table, sc.constant([3, 1, 4, 1, 5, 0, 2, 6, 5, 3, 5], table.name, table.dtype))
            places = (table, value % 11), (table, near * 2 + axes[-1] % 3), (self.bordered(table), value)
            tensor, place = self.pick(*places)
            return self.define(axes, tensor[place])
        if kind == "taps":
            (k,), table = sc.axes(k=3), sc.Input(self.name("t"), (5, 3), self.weight_type(source, "float32"))
            return self.define(axes, sc.sum(self.bordered(source)[(*axes[:-1], axes[-1] + k)] * table[near, k], k))
        length = source.shape[d]
        if kind == "scaled":
            (count,) = sc.sizes("V")
            axes = self.axes([count if n == d else extent for n, extent in enumerate(source.shape)])
            place = axes[d] * length // count
        elif kind == "inside":
            place = self.pick(sc.clamp(value, 0, length - 1), value % length)
        else:
            place = axes[d] + (near - 2 if kind == "shift" else value)
        tensor = source if kind in ("inside", "scaled") else self.bordered(source)
        return self.define(axes, tensor[(*axes[:d], place, *axes[d + 1 :])])

    def algorithm(self):
        rank = self.pick(2, 1, 2, 3, 2)
        shape = [self.pick(size, size, size, self.pick(16, 7, 3, 24)) for size in sc.sizes("D H W")[-rank:]]
        tensor = first = sc.Input("image", shape, self.pick(*TYPES))
        funcs = []
        for _ in range(self.pick(1, 2, 1, 3, 2)):
            kind = self.pick("stencil", "pointwise", "stencil", "channels", "stencil", "resample", "normalise")
            kind = "lookup" if self.lookups and self.pick(True, False) else kind
            tensor = self.pointwise(tensor, first) if kind == "pointwise" else getattr(self, kind)(tensor)
            funcs.append(tensor)
        if self.pick(False, False, False, True):
            funcs.append(self.sibling(tensor, funcs[-2] if len(funcs) > 1 else first))
            pair = tensor, self.pick(*(func for func in funcs if func is not tensor))
            return self.pick(pair, pair[::-1])
        return tensor


def drawing(draw):
    return lambda count: draw(st.integers(0, count - 1))


@st.composite
def algorithms(draw):
    return Builder(drawing(draw)).algorithm()
