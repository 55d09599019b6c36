"""Draws sums of products that tensor cores can make: matrix products and layers, alone or beside other Funcs."""

from hypothesis import strategies as st
from random_algorithms import Builder, drawing

import schedconv as sc

KINDS = (("float16",) * 2, ("int8",) * 2, ("tf32",) * 2, ("bfloat16",) * 2, ("float16",) * 2, ("uint8", "int8"))


class ProductBuilder(Builder):
    def length(self, name, *fixed):
        choice = self.pick(*fixed, None)
        return sc.sizes(name)[0] if choice is None else choice

    def operand(self, name, shape, kind):
        """A tensor, and how its elements become factors."""
        tensor = sc.Input(name, shape, "float32" if kind == "tf32" else kind)
        if self.pick(*[False] * 5, True):
            axes = sc.axes(**{f"i{d}": length for d, length in enumerate(shape)})
            tensor = self.define(axes, sc.cast(sc.minimum(tensor[axes], 2), tensor.dtype))
        return tensor, (lambda element: sc.cast(element, "tf32")) if kind == "tf32" else (lambda element: element)

    def matrices(self, kinds):
        M, N, K = self.length("M", 64, 17, 70), self.length("N", 32, 3, 1), self.length("K", 64, 17, 48)
        i, j, k = sc.axes(i=M, j=N, k=K)
        places = [self.pick((row, k), (k, row)) for row in (i, j)]
        factors = []
        for name, place, kind in zip(("left", "right"), places, kinds):
            tensor, factor = self.operand(name, [axis.extent for axis in place], kind)
            factors.append(factor(tensor[place]))
        return (i, j), sc.sum(factors[0] * factors[1], k)

    def layer(self, kinds):
        rank, groups = self.pick(2, 2, 1, 3), self.pick(1, 1, 1, 2)
        channels, filters = self.pick(16, 3, 17, 32, 64, 1, 24), self.pick(16, 8, 17, 3) if groups == 1 else 64
        lengths = [self.length(name, 13, 8, 20) if rank < 3 else 5 for name in "DHW"[-rank:]]
        taps = [self.pick(3, 1, 2) for _ in lengths]
        stride, dilation = self.pick((1, 1), (1, 1), (1, 1), (2, 1), (1, 2), (1, -1))
        image, left = self.operand("image", (*lengths, channels * groups), kinds[0])
        weights, right = self.operand("weights", (filters * groups, *taps, channels), kinds[1])
        *points, f = sc.axes(
            **{a: (n + stride - 1) // stride for a, n in zip("zyx"[-rank:], lengths)}, f=filters * groups
        )
        *steps, c = sc.axes(**{f"k{a}": n for a, n in zip("zyx"[-rank:], taps)}, c=channels)
        padded = sc.border(image, "constant") if self.pick(True, True, False) else self.bordered(image)
        element = padded[(*(p * stride + k * dilation - 1 for p, k in zip(points, steps)), f // filters * channels + c)]
        return self.pick((*points, f), (*points, f), (f, *points)), sc.sum(
            left(element) * right(weights[f, *steps, c]), (*steps, c)
        )

    def product(self):
        axes, total = self.pick(self.layer, self.matrices, self.layer)(self.pick(*KINDS))
        if self.pick(True, False):
            total = sc.maximum(total + sc.Input("bias", (axes[-1].extent,), "float32")[axes[-1]], 0)
        narrow = self.pick(None, "float16", "int8")
        func = self.define(axes, sc.cast(total, narrow, saturate=True) if narrow else total)
        if not self.pick(*[False] * 4, True):
            return func
        (w,) = sc.axes(w=2)
        return self.define(axes, sc.max(self.bordered(func)[axes[0] + w, *axes[1:]], w))


@st.composite
def products(draw):
    return ProductBuilder(drawing(draw)).product()
