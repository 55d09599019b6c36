"""Products of matrices."""

from dataclasses import replace

import numpy as np

import schedconv as sc

from ...errors import AlgorithmError
from ...ir.expr import DType
from ...ir.ops import is_float
from ...lang.algorithm.values import wrap_extent
from .builder import Builder
from .model import Array
from .pointwise import stretched
from .shapes import Order, planar, shown
from .values import Foldable, Open, Reshaped, Stored, Value, common_type, constant_behind, order_of, shape_of
from .views import with_shape


def layer_type(values: Value, *weights: Value | None) -> DType:
    """The type of a layer's operands. Constant floats may be of any width."""

    def may_differ(each: Value | None) -> bool:
        return isinstance(each, np.ndarray) and is_float(each.dtype) and is_float(values.dtype)

    return common_type(values, *(each for each in weights if not may_differ(each)))


def matmul(build: Builder, name: str, left: Value, right: Value, result: DType | None = None) -> Value:
    """As `numpy.matmul`. Integers that are to give another type of `result` may differ in theirs."""
    a, b = shape_of(left), shape_of(right)
    if not (a and b) or not build.sizes.equal(a[-1], b[-2:][0]):
        raise AlgorithmError(f"the shapes {shown(a)} and {shown(b)} cannot be multiplied")
    if isinstance(left, Reshaped) and len(b) == 2:
        if len(left.source.shape) > 1 and left.source.shape[-1] == a[-1]:  # as a linear layer folds an image's pixels
            return with_shape(build, name, matmul(build, name, left.source, right, result), (*a[:-1], b[1]))
        if isinstance(right, np.ndarray) and len(a) == 2:
            left, right = _as_it_lies(build, left, right)
    dtypes = (left.dtype, right.dtype) if result else [layer_type(left, right)] * 2
    left, right = (build.opened(each, name) if isinstance(each, Reshaped) else each for each in (left, right))
    orders = _order(left, len(a) - 1), _order(right, max(len(b) - 2, 0))
    rows, columns = (
        Stored(build.factor(value, order, f"{name}_{role}", dtype, "matmul"), order, dtype)
        for value, order, role, dtype in zip((left, right), orders, ("rows", "weights"), dtypes)
    )
    lengths = build.sizes.broadcast(a[:-2], b[:-2])
    batch = sc.axes(**{f"b{d}": wrap_extent(length) for d, length in enumerate(lengths)})
    n = sc.axes(n=wrap_extent(a[-2])) if len(a) > 1 else ()
    f = sc.axes(f=wrap_extent(b[-1])) if len(b) > 1 else ()
    (k,) = sc.axes(k=wrap_extent(min(a[-1], b[-2:][0], key=lambda length: length.length)))
    term = columns[(*stretched(build, batch, b[:-2]), k, *f)] * rows[(*stretched(build, batch, a[:-2]), *n, k)]
    over, dtype, layer = (*batch, *n, *f), result or dtypes[0], None
    if isinstance(right, np.ndarray) and len(b) == 2 and is_float(dtype):
        layer = Foldable(f[0], constant_behind(columns.tensor), lambda numbers: numbers[:, None])
    return Open(name, over, sc.sum(term, k), planar(len(over)), dtype, product=True, layer=layer)


def _order(value: Value, summed: int) -> Order:
    """A factor is read as it lies if its matrices are innermost. Any other gets the summed axis last."""
    rank, order = len(value.shape), order_of(value)
    lies = isinstance(value, Stored) or (isinstance(value, Open) and (value.is_view or bool(value.sums)))
    if lies and order[:-2] == planar(max(rank - 2, 0)):
        return order
    return (*(axis for axis in range(rank) if axis != summed), summed)


def _as_it_lies(build: Builder, rows: Reshaped, weights: Array) -> tuple[Value, Value]:
    """Images are flattened with their channels last, and the weights are put in that order instead."""
    source = rows.source
    if source.shape[:1] != rows.shape[:1] or source.order[:1] != (0,):
        return rows, weights
    images = weights.T.reshape(weights.shape[1], *build.sizes.fixed(source.shape[1:]))
    flat = replace(build.reshape(rows, source.order), order=planar(2))
    return flat, images.transpose(source.order).reshape(weights.T.shape).T
