"""Turns a model into Inputs and Funcs, a node at a time."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

import schedconv as sc

from ...errors import ArgumentError, listing
from ...ir.expr import DType
from .model import Declared, Model
from .shapes import planar
from .values import Builder, Open, Reshaped, Stored, Value

BATCH = "N"
InputShape = tuple[sc.Expr | int, ...]
Write = Callable[..., Value | Sequence[Value]]  # a node's results, from a builder, the node and its inputs


class Algorithm(NamedTuple):
    inputs: tuple[sc.Input, ...]
    outputs: tuple[sc.Func, ...]
    funcs: Mapping[str, sc.Func]


def input_shapes(model: Model, given: object) -> list[InputShape]:
    names = [declared.name for declared in model.inputs]
    given = {} if given is None else given
    if not isinstance(given, Mapping) or not given.keys() <= set(names):
        raise ArgumentError(
            f"shapes= takes a dictionary for some of the inputs, {listing(map(repr, names))}; not {given!r}"
        )
    return [_input_shape(declared, given.get(declared.name)) for declared in model.inputs]


def _input_shape(declared: Declared, asked: Any) -> InputShape:
    shape = declared.shape
    if asked is not None:
        if not isinstance(asked, tuple | list) or not all(
            n is None or (isinstance(n, int | np.integer) and n > 0) for n in asked
        ):
            raise ArgumentError(
                f"a shape in shapes= has whole numbers above 0, or None for the model's own, not {asked!r}"
            )
        own = (None,) * len(asked) if shape is None else shape
        if len(asked) != len(own) or any(isinstance(old, int) and n not in (None, old) for old, n in zip(own, asked)):
            raise ArgumentError(f"input {declared.name!r} has shape {shape}, and cannot take the shape {tuple(asked)}")
        shape = tuple(old if n is None else int(n) for old, n in zip(own, asked))
    if shape is None or not all(isinstance(length, int) for length in shape[1:]):
        raise ArgumentError(
            f"input {declared.name!r} has {'no shape' if shape is None else f'shape {shape}'}, and only the first axis "
            f"may stay open; pass one such as shapes={{{declared.name!r}: (None, 3, 224, 224)}}"
        )
    return tuple(length if isinstance(length, int) else sc.sizes(BATCH)[0] for length in shape)


def translate(model: Model, write: Write, shapes: Sequence[InputShape], build: Builder, edges: DType) -> Algorithm:
    """Writes a model's nodes as Funcs. The model's float32 is held as `edges` in inputs and outputs."""
    values: dict[str, Value] = dict(model.constants)
    inputs, outputs, uses = [], {}, model.uses()

    def at_edge(dtype: DType) -> DType:
        return edges if dtype == np.float32 else dtype

    def output(value: Value, name: str) -> Stored:
        value = build.opened(value, name)
        order = planar(len(value.axes))
        return Stored(build.store(value, order, at_edge(value.dtype)), order, value.dtype, at_edge=True)

    for declared, shape in zip(model.inputs, shapes):
        inputs.append(sc.Input(build.fresh(declared.name), shape, at_edge(declared.dtype)))
        values[declared.name] = Stored(inputs[-1], planar(len(shape)), declared.dtype, at_edge=True)
    for node in model.nodes:
        with node.blamed():
            results = write(build, node, *map(values.get, node.inputs))
            for name, value in zip(node.outputs, results if isinstance(results, tuple) else (results,)):
                if name in model.outputs:
                    value = outputs[name] = output(value, name)
                elif uses[name] > 1 and name and isinstance(value, Open | Reshaped):
                    value = build.stored(value, name)
                if name:
                    values[name] = value
    # What no node made, or is listed a second time, is copied.
    funcs = [(outputs.pop(name, None) or output(values[name], name)).tensor for name in model.outputs]
    return Algorithm(tuple(inputs), tuple(func for func in funcs if isinstance(func, sc.Func)), build.funcs)
