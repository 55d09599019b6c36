"""Turns a model into Inputs and Funcs, a node at a time."""

from collections import defaultdict
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

import schedconv as sc

from ...ir.index import Size, product
from ...lang.algorithm.pipeline import pipeline_of
from ...lang.algorithm.values import wrap_extent
from .builder import Builder
from .model import Array, Model, Node
from .shapes import Shape, as_shape, planar
from .sizes import MustBeFixed, Sizes
from .values import Open, Reshaped, Stored, Value, compact, shape_of

_FEW_ELEMENTS = 1 << 16  # of a folded constant, which may outgrow those that it comes from


class Dialect(NamedTuple):
    """The operators of one source of models."""

    write: Callable[..., Any]  # a node's result, or a tuple of them, from a builder, the node and its inputs
    pointwise: Container[str]
    measuring: Container[str]  # those that read only their input's shape


@dataclass(frozen=True)
class Translation:
    """A model's Funcs. They serve every call whose sizes pass the guards."""

    inputs: tuple[sc.Input, ...]
    outputs: tuple[Any, ...]  # what the caller's `output` made of each
    build: Builder


def translate(
    model: Model,
    dialect: Dialect,
    sizes: Mapping[Size, int],
    builder: Callable[[Sizes], Builder],
    output: Callable[[Builder, Value, int], tuple[Any, Value]],
) -> Translation:
    """Writes the nodes for a call of these sizes, and leaves open as many as can be.

    `output` stores the output of some number. It gives what its caller wants of that, and the value for later readers.
    """
    fixed: set[Size] = set()
    while True:
        try:
            return _translate(model, dialect, builder(Sizes(sizes, fixed)), output)
        except MustBeFixed as need:
            assert not need.sizes <= fixed
            fixed = fixed | need.sizes


def _translate(model: Model, dialect: Dialect, build: Builder, output: Any) -> Translation:
    values: dict[str, Any] = dict(model.constants)
    inputs, outputs, (several, together) = [], {}, _readers(model, dialect)
    places = {name: n for n, name in reversed(list(enumerate(model.outputs)))}
    for declared in model.inputs:
        shape: Shape = tuple(map(build.sizes.known, as_shape(declared.shape)))  # type: ignore[arg-type]
        shape = as_shape([1]) if declared.boxed else shape
        order, held = declared.order or planar(len(shape)), declared.held or declared.dtype
        inputs.append(sc.Input(build.fresh(declared.name), [wrap_extent(shape[axis]) for axis in order], held))
        stored = Stored(inputs[-1], order, declared.dtype, at_edge=True)
        values[declared.name] = Reshaped(declared.name, stored, ()) if declared.boxed else stored
    for node in model.nodes:
        build.node = node
        with node.blamed():
            for name, value in zip(node.outputs, _results(build, dialect, node, [values.get(n) for n in node.inputs])):
                if name in places:
                    outputs[places[name]], value = output(build, value, places[name])
                if name in together:
                    value = _unfoldable(value)
                elif name in several and isinstance(value, Open | Reshaped):
                    value = _unfoldable(build.shared(value, name))
                if name:
                    values[name] = value
    # What no node made, or is listed a second time, is copied.
    found = [outputs[n] if n in outputs else output(build, values[name], n)[0] for n, name in enumerate(model.outputs)]
    return Translation(tuple(inputs), tuple(found), build)


def _unfoldable(value: Any) -> Any:
    if isinstance(value, Reshaped):
        return replace(value, source=_unfoldable(value.source))
    return replace(value, layer=None) if isinstance(value, Open) and value.layer else value


def _readers(model: Model, dialect: Dialect) -> tuple[set[str], set[str]]:
    """The values that are read more than once, and those of them whose readers all meet again in one expression."""
    groups: dict[str, list[Node | None]] = defaultdict(list)  # for each reader, the last node of its expression
    for name in model.outputs:
        groups[name].append(None)
    for node in (node for node in reversed(model.nodes) if node.operator not in dialect.measuring):
        after = {*groups[node.outputs[0]]}
        last = (after.pop() if len(after) == 1 else None) or node
        for name in filter(None, node.inputs):
            groups[name].append(last if node.operator in dialect.pointwise else None)
    several = {name for name, readers in groups.items() if readers[1:]}
    return several, {name for name in several if len({*groups[name]}) == 1 and groups[name][0]}


def _results(build: Builder, dialect: Dialect, node: Node, inputs: Sequence[Any]) -> Sequence[Any]:
    """A node of constants is worked out now, by the reference, from the same operator."""

    def written(build: Builder) -> tuple[Any, ...]:
        results = dialect.write(build, node, *inputs)
        return results if isinstance(results, tuple) else (results,)

    if all(each is None or isinstance(each, np.ndarray) for each in inputs):
        most = max(sum(compact(each).size for each in inputs if each is not None), _FEW_ELEMENTS)
        results = written(scratch := Builder(build.sizes))
        pending = {n: each for n, each in enumerate(results) if isinstance(each, Stored | Open | Reshaped)}
        if all(product(shape_of(each)).range[1] <= most for each in pending.values()):
            arrays = {n: _evaluated(scratch, each) for n, each in pending.items()}
            if all(array is not None for array in arrays.values()):
                return [arrays.get(n, each) for n, each in enumerate(results)]
    return written(build)


def _evaluated(build: Builder, value: Value) -> Array | None:
    """None for one that depends on an open size."""
    func = build.store(build.opened(value, "constant"), planar(len(value.shape)), value.dtype)
    return None if pipeline_of(func).sizes else np.asarray(sc.reference(func, sizes=None, **build.weights([func])))
