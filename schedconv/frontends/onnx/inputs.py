"""The shapes of a model's inputs: which lengths are open, under which names, and what a call makes of them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ...codegen.names import plain_word
from ...errors import ArgumentError, listing
from ...ir.index import Index, Size, index
from ..graph.model import Declared, Dimension, Model

BATCH = Size("N")
USUAL_LENGTH = 1024  # of any other open size, until a call tells it


def with_shapes(model: Model, given: object) -> Model:
    """The model with a number or a size for each length of its inputs."""
    names = [declared.name for declared in model.inputs]
    given = {} if given is None else given
    if not isinstance(given, Mapping) or not given.keys() <= set(names):
        raise ArgumentError(
            f"shapes= takes a dictionary for some of the inputs, {listing(map(repr, names))}; not {given!r}"
        )
    shapes = [_shape(declared, given.get(declared.name)) for declared in model.inputs]
    sizes: dict[object, Size] = {shape[0]: BATCH for shape in shapes if shape and isinstance(shape[0], str)}

    def length(name: str, axis: int, found: Dimension) -> Index:
        if isinstance(found, int | Index) or not axis:
            return index(found if isinstance(found, int | Index) else BATCH)
        word = plain_word(key := found or f"{name}_{axis}")
        while key not in sizes and Size(word) in (BATCH, *sizes.values()):
            word += "_"
        return index(sizes.setdefault(key, Size(word)))

    pairs = zip(model.inputs, shapes)
    inputs = (replace(each, shape=tuple(length(each.name, *at) for at in enumerate(shape))) for each, shape in pairs)
    return replace(model, inputs=tuple(inputs))


def _shape(declared: Declared, asked: Any) -> tuple[Dimension, ...]:
    shape = declared.shape
    if asked is None:
        if shape is None:
            example = f"shapes={{{declared.name!r}: (None, 3, 224, 224)}}"
            raise ArgumentError(f"input {declared.name!r} has no shape; pass one such as {example}")
        return shape
    if not isinstance(asked, tuple | list) or not all(
        n is None or (isinstance(n, int | np.integer) and n > 0) for n in asked
    ):
        raise ArgumentError(f"a shape in shapes= has whole numbers above 0, or None for the model's own, not {asked!r}")
    own = (None,) * len(asked) if shape is None else shape
    if len(asked) != len(own) or any(isinstance(old, int) and n not in (None, old) for old, n in zip(own, asked)):
        raise ArgumentError(f"input {declared.name!r} has shape {shape}, and cannot take the shape {tuple(asked)}")
    return tuple(old if n is None else int(n) for old, n in zip(own, asked))


def sizes_of(inputs: Sequence[Declared], shapes: Sequence[Sequence[int]]) -> dict[Size, int]:
    """Those that arrays of these shapes tell. The kernel checks the rest."""
    pairs = (zip(each.shape or (), shape) for each, shape in zip(inputs, shapes) if len(shape) == len(each.shape or ()))
    found = [(length.atom, n) for pair in pairs for length, n in pair if isinstance(length, Index)]
    return {size: int(n) for size, n in reversed(found) if isinstance(size, Size)}
