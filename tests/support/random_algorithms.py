"""Draws pipelines of stencils, layers and pointwise steps, on whole numbers small enough to stay exact."""

import numpy as np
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
IMAGING = ("lookup", "recurrence", "histogram", "rank", "place", "complex")


class Builder:
    def __init__(self, below, more=()):
        """`below(n)` draws one of 0 to n - 1. `more` are some of `IMAGING`, to draw as well."""
        self.below, self.count, self.more, self.pairs = below, 0, more, None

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

    def stencil(self, source, kinds=("weighted", "weighted", "max", "weighted", "spread")):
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
        if (kind := self.pick(*kinds)) in ("rank", "median", "masked"):
            return self.define(axes, self.ranked(kind, element, over))
        if kind == "weighted":
            weights = sc.Input(
                self.name("w"), [tap.extent for tap in over], self.weight_type(source, "float32", "int8")
            )
            return self.define(axes, sc.sum(element * weights[over], over))
        return self.define(
            axes, sc.max(element, over) if kind == "max" else sc.sum(element, over) - sc.min(element, over)
        )

    def rank(self, source):
        return self.stencil(source, ("rank", "median", "median", "masked"))

    def ranked(self, kind, element, over):
        """Over all the taps, or those that a constant, the taps themselves or the data let through."""
        shape = [tap.extent for tap in over]
        mask = np.array([self.below(3) > 0 for _ in np.ndindex(*shape)]).reshape(shape)
        mask.flat[0], count = True, mask.size
        tests = sc.constant(mask, self.name("m"))[over], sum(over) != 1, (element != 2) | (sum(over) == 0)
        where = self.pick(*tests, *[None] * 3 * (kind != "masked"))
        if kind == "masked":
            return self.pick(sc.min, sc.sum)(element, over, where=where)
        if kind == "median":
            return sc.median(element, over, where=where)
        return sc.rank(element, self.below(count if where is None else 1), over, where=where)

    def place(self, source):
        axes, (k,) = self.axes(source.shape), sc.axes(k=self.pick(3, 5, 1))
        element = self.bordered(source)[(*axes[:-1], axes[-1] + k - 1)]
        return self.define(axes, self.pick(sc.argmax, sc.argmin)(element, k, where=self.pick(None, element != 1)))

    def recurrence(self, source):
        """Filters that stay small, and running sums and extremes, along any axis and either way."""
        axes, d, way = self.axes(source.shape), self.below(len(source.shape)), self.pick(-1, -1, 1)
        kind = self.pick("sum", "filter", "filter", "extreme", "machine")
        dtype = source.dtype if kind == "extreme" else "int32" if kind != "sum" else (source[axes] + 0).dtype
        func = sc.Func(self.name("f"), dtype)

        def back(tensor, steps):
            return sc.border(tensor, "constant", fill)[(*axes[:d], axes[d] + way * steps, *axes[d + 1 :])]

        fill, value = self.pick(0, 0, 1), source[axes]
        if kind == "sum":
            func[axes] = back(func, 1) + sc.cast(sc.clamp(value, 0, 3), dtype)
        elif kind == "extreme":
            func[axes] = self.pick(sc.maximum, sc.minimum)(value, back(func, 1))
        elif kind == "machine":
            table = sc.constant([3, 1, 4, 1, 5, 0, 2], self.name("t"))
            func[axes] = table[(back(func, 1) + sc.cast(value, "int32") + axes[d]) % 7]
        else:
            (k,) = sc.axes(k=self.pick(2, 3))
            fed = sc.cast(value, "int32") + self.pick(0, sc.cast(back(source, self.pick(1, 2)), "int32"))
            func[axes] = (sc.sum(back(func, k + 1) * (k + 2), k, "int32") + fed) % 13
        return func

    def histogram(self, source):
        """Of one axis, or of cells along it, with bins that data may miss."""
        d, shape = self.below(len(source.shape)), list(source.shape)
        shape[d] = self.pick(8, 5, 21, *sc.sizes("V"), 12)
        joint = len(shape) > 1 and self.pick(False, False, True)
        axes = self.axes([3 if joint and n == (d + 1) % len(shape) else extent for n, extent in enumerate(shape)])
        over = sc.axes(r=source.shape[d], q=source.shape[(d + 1) % len(shape)])[: 1 + joint]
        at = {d: over[0]} | ({(d + 1) % len(shape): over[-1]} if joint else {})
        point = tuple(at.get(n, axis) for n, axis in enumerate(axes))
        key, element, bins = self.wild(source, point), source[point], axes[d]
        where = self.pick(key == bins, bins == key % 5, key + over[0] == bins * 2 - 1, element == bins + 1)
        where = self.pick(where, where, where, bins == over[0] * 2 % 7, bins + over[0] == 6)
        where = where & ((over[-1] + sc.cast(key, "int32")) % 4 == axes[(d + 1) % len(shape)]) if joint else where
        where = self.pick(where, where, where & (over[0] != 1), where & (bins != 2))
        small = sc.clamp(element, 0, 3)
        term = self.pick(
            1, small, small * 0.5, small * (bins % 3), small * sc.Input(self.name("t"), (shape[d],), "int8")[bins]
        )
        total = sc.sum(term, over, where=where)
        most = sc.clamp(self.pick(sc.max, sc.min)(element, over, where=where), 0, 9)
        return self.define(axes, self.pick(total, total, most, total + most))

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

    def complex(self, source):
        """Goes through a few Funcs of small complex numbers, and leaves the last of those in `self.pairs`."""
        axes, dtype = self.axes(source.shape), self.pick("complex64", "complex128")
        small = sc.cast(source[axes], "int32") % 5
        gains = sc.Input(self.name("g"), self.pick(source.shape, source.shape[-1:], ()), dtype)
        func = self.define(axes, sc.complex(small, 2 - small) * gains[axes[len(axes) - len(gains.shape) :]])
        for _ in range(self.pick(1, 2)):
            axes, (k,) = self.axes(source.shape), sc.axes(k=3)
            kind, d = self.pick("filter", "choice", "lookup", "recurrence", "filter"), self.below(len(axes))

            def moved(tensor, step):
                return tensor[(*axes[:d], axes[d] + step, *axes[d + 1 :])]  # noqa: B023

            edged = sc.border(func, self.pick(*MODES), self.pick(0, 1 - 2j))
            if kind == "filter":
                taps = self.pick(sc.Input(self.name("w"), (3,), dtype), sc.constant([1j, 2, 1 - 1j], self.name("w")))
                func = self.define(axes, sc.sum(moved(edged, k - 1) * sc.conj(taps[k]), k))
            elif kind == "choice":
                func = self.define(axes, sc.select(func[axes] == 0, 1j, moved(edged, 1) / 2j) - moved(edged, -2))
            elif kind == "lookup":
                func = self.define(axes, moved(edged, sc.clamp(sc.cast(sc.imag(func[axes]), "int32"), -2, 2)))
            else:
                value, func = func[axes], sc.Func(self.name("f"), dtype)
                func[axes] = moved(sc.border(func, "constant", 1j), self.pick(-1, 2)) * 1j + value
        self.pairs, axes = func, self.axes(source.shape)
        return self.define(axes, sc.cast(sc.real(func[axes]) + 2 * sc.imag(func[axes]), "int32") % 7)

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
            kind = self.pick(*self.more) if self.more and self.pick(True, False, True) else kind
            tensor = self.pointwise(tensor, first) if kind == "pointwise" else getattr(self, kind)(tensor)
            funcs.append(tensor)
        if self.pairs is not None and self.pick(True, False):
            return self.pick(self.pairs, (tensor, self.pairs))
        if self.pick(False, False, False, True):
            funcs.append(self.sibling(tensor, funcs[-2] if len(funcs) > 1 else first))
            pair = tensor, self.pick(*(func for func in funcs if func is not tensor))
            return self.pick(pair, pair[::-1])
        return tensor


def drawing(draw):
    return lambda count: draw(st.integers(0, count - 1))


@st.composite
def algorithms(draw, more=()):
    return Builder(drawing(draw), more).algorithm()
