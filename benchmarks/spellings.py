"""Pipelines that are each spelled in several ways: taps written out or as a reduction, stages named or not."""

from collections.abc import Callable
from itertools import product

import schedconv as sc

SHAPE = (2560, 4096)
H, W = sc.sizes("H W")
Value = Callable[[sc.Expr, sc.Expr], sc.Expr]  # at a row and a column


class Spelling:
    """Builds a pipeline with no borders, which is what lets a stage go unnamed."""

    def __init__(self, written_out: bool, named: bool) -> None:
        self.written_out, self.named, self.image = written_out, named, sc.Input("image", (H, W), "float32")

    def total(self, term: Value, rows: int, columns: int) -> sc.Expr:
        """The sum of a term over a window."""
        if self.written_out:
            first, *others = (term(ky, kx) for ky, kx in product(range(rows), range(columns)))
            return sum(others, first)
        ky, kx = sc.axes(ky=rows, kx=columns)
        return sc.sum(term(ky, kx), [tap for tap in (ky, kx) if tap.extent != 1])

    def stage(self, name: str, value: Value, rows: int, columns: int) -> Value:
        """A stage that is so many rows and columns short of the image."""
        if not self.named:
            return value
        func = self.func(name, value, rows, columns)
        return lambda y, x: func[y, x]

    def func(self, name: str, value: Value, rows: int, columns: int) -> sc.Func:
        func, (y, x) = sc.Func(name), sc.axes(y=H - rows, x=W - columns)
        func[y, x] = value(y, x)
        return func


def dense(s: Spelling) -> sc.Func:
    weights = sc.Input("weights", (5, 5), "float32")
    square = s.stage("square", lambda y, x: s.image[y, x] * s.image[y, x], 0, 0)
    return s.func("energy", lambda y, x: s.total(lambda i, j: weights[i, j] * square(y + i, x + j), 5, 5), 4, 4)


def separable(s: Spelling) -> sc.Func:
    weights = sc.Input("weights", (9,), "float32")
    rows = s.stage("rows", lambda y, x: s.total(lambda _, j: weights[j] * s.image[y, x + j], 1, 9), 0, 8)
    return s.func("blur", lambda y, x: s.total(lambda i, _: weights[i] * rows(y + i, x), 9, 1), 8, 8)


def harris(s: Spelling) -> sc.Func:
    gx = s.stage("gx", lambda y, x: s.image[y + 1, x + 2] - s.image[y + 1, x], 2, 2)
    gy = s.stage("gy", lambda y, x: s.image[y + 2, x + 1] - s.image[y, x + 1], 2, 2)

    def window(name: str, a: Value, b: Value) -> Value:
        both = s.stage(name, lambda y, x: a(y, x) * b(y, x), 2, 2)
        return s.stage(f"sum_{name}", lambda y, x: s.total(lambda i, j: both(y + i, x + j), 3, 3), 4, 4)

    def response(y: sc.Expr, x: sc.Expr) -> sc.Expr:
        xx, xy, yy = (each(y, x) for each in sums)
        return xx * yy - xy * xy - 0.04 * (xx + yy) ** 2

    sums = window("xx", gx, gx), window("xy", gx, gy), window("yy", gy, gy)
    return s.func("corners", response, 4, 4)


PIPELINES = {"5x5 of squares": dense, "separable, 9 taps": separable, "Harris": harris}
SPELLINGS = {
    f"{'written out' if written_out else 'reduction'}, {'named' if named else 'unnamed'}": (written_out, named)
    for written_out, named in product((False, True), (True, False))
}


def spelled(pipeline: str, spelling: str) -> sc.Func:
    return PIPELINES[pipeline](Spelling(*SPELLINGS[spelling]))
