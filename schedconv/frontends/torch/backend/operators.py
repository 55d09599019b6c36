"""The table of ATen's operators, by their names."""

from typing import Any

from torch.fx.node import map_aggregate

from ....errors import AlgorithmError
from ....ir.index import index
from ...graph.builder import Builder
from ...graph.model import Node
from ...graph.shapes import Shape, shown
from ...graph.translate import Dialect
from ...graph.values import Value, shape_of
from .layers import LAYERS
from .pointwise import POINTWISE, Op
from .reading import Operand, number
from .views import VIEWS

OPERATORS = POINTWISE | VIEWS | LAYERS
# Beyond those that PyTorch takes apart by default. Autograd can then keep less, and compute the rest again.
DECOMPOSED = (
    "_native_batch_norm_legit", "_native_batch_norm_legit_functional", "native_batch_norm", "native_layer_norm",
    "native_group_norm", "_batch_norm_with_update", "_batch_norm_with_update_functional", "batch_norm_backward",
    "linalg_vector_norm", "upsample_nearest2d_backward", "upsample_nearest1d", "upsample_nearest2d",
    "upsample_nearest3d", "upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d", "upsample_bicubic2d",
)  # fmt: skip


def _write(build: Builder, node: Node, *inputs: Value) -> tuple[Any, ...]:
    def argument(value: Any) -> Any:
        return inputs[value.number] if isinstance(value, Operand) else number(build.sizes, value)

    def lengths(formulas: Any) -> Shape:
        return tuple(index(number(build.sizes, each)) for each in formulas)

    args, kwargs = map_aggregate((node.get("args"), node.get("kwargs")), argument)
    dtypes, shapes = node.get("dtypes"), [lengths(each or ()) for each in node.get("shapes")]
    first = next(n for n, dtype in enumerate(dtypes) if dtype is not None)
    wanted = tuple(bool(name) and dtype is not None for name, dtype in zip(node.outputs, dtypes))
    op = Op(build, node.name, dtypes[first], shapes[first], wanted, lambda: lengths(node.get("strides")))
    found = OPERATORS[node.operator](op, *args, **kwargs)
    results = found if isinstance(found, tuple) else (found,)
    for value, dtype, shape, is_read in zip(results, dtypes, shapes, wanted):
        if is_read and (value.dtype != dtype or not build.sizes.alike(shape_of(value), shape)):
            raise AlgorithmError(
                f"it would give {value.dtype} of {shown(shape_of(value))}, not {dtype} of {shown(shape)}"
            )
    return results


ATEN = Dialect(_write, POINTWISE, ("full_like",))
