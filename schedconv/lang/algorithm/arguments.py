"""Checks the arguments of a call against the algorithm's inputs, and brings host values to NumPy."""

from collections.abc import Collection
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from ...errors import ArgumentError, listing
from ...ir.expr import Buffer
from .. import arrays
from . import types
from .pipeline import Pipeline

NUMBERS = (float, int, bool, complex)


def check_names(pipeline: Pipeline, given: Collection[str], complete: bool = True) -> None:
    names = [buffer.name for buffer in pipeline.given]
    if fixed := [name for name in given if name in pipeline.constants]:
        raise ArgumentError(f"{listing(fixed)} is a constant of the algorithm; to give it values, make it an sc.Input")
    known = f"the inputs of {pipeline.name} are {listing(names)}"
    if unknown := [name for name in given if name not in names]:
        raise ArgumentError(f"unknown input {listing(map(repr, unknown))}; {known}")
    if complete and (missing := [name for name in names if name not in given]):
        raise ArgumentError(f"missing input {listing(missing)}; {known}")


def refuse_positional(pipeline: Pipeline) -> NoReturn:
    raise ArgumentError(f"pass inputs by name: {listing(f'{buffer.name}=...' for buffer in pipeline.given)}")


def refuse_type(name: str, found: object, buffer: Buffer) -> NoReturn:
    raise ArgumentError(
        f"{name} is {found}, but {buffer.name} is declared {buffer.dtype}; convert it, or change the declaration"
    )


def host_view(value: Any, name: str, buffer: Buffer) -> NDArray[Any]:
    """An array of the buffer's type as NumPy sees it, in any layout. Device memory is copied."""
    if isinstance(value, np.ma.MaskedArray):
        raise ArgumentError(f"{name} is a masked array, and its mask would be ignored; pass {name}.filled(value)")
    if arrays.is_torch(value):
        if (found := arrays.type_name(value.dtype)) != buffer.dtype.name:
            refuse_type(name, found, buffer)
        value = arrays.to_host(value)
    elif hasattr(value, "__cuda_array_interface__") and hasattr(value, "get"):
        value = value.get()
    elif not hasattr(value, "__array__") and hasattr(value, "__dlpack__"):
        try:
            value = np.from_dlpack(value)
        except (BufferError, RuntimeError) as error:
            raise ArgumentError(f"{name} cannot be read on the host ({error}); pass a NumPy array") from error
    elif not any(hasattr(value, protocol) for protocol in ("__array__", "__array_interface__")):
        raise ArgumentError(f"{name} is a {type(value).__name__}; pass a NumPy, CuPy, PyTorch or DLPack array")
    array = np.asarray(value)
    if array.dtype != buffer.dtype and array.dtype.name != buffer.dtype.name:
        refuse_type(name, array.dtype.name, buffer)
    return array


def host_array(value: Any, buffer: Buffer) -> NDArray[Any]:
    """An input as a contiguous native array. Numbers, and lists of them, take the declared type."""
    if type(value) is np.ndarray and value.dtype is buffer.dtype and value.flags.carray:
        return value
    if type(value) in NUMBERS and types.holds(buffer.dtype, value):
        return np.array(value, buffer.dtype)
    if isinstance(value, types.Number | np.generic | list | tuple):
        try:
            elements = np.array(value, dtype=object)
        except ValueError as error:
            raise ArgumentError(f"{buffer.name} is a ragged list; give its rows one length") from error
        numbers = [element.item() if isinstance(element, np.generic) else element for element in elements.flat]
        for number in numbers:
            if not (isinstance(number, types.Number) and types.holds(buffer.dtype, number)):
                raise ArgumentError(f"{buffer.name} is declared {buffer.dtype}, which cannot hold {number!r}")
        return np.array(numbers, buffer.dtype).reshape(elements.shape)
    array = np.asarray(host_view(value, buffer.name, buffer), buffer.dtype, order="C")
    return array if array.flags.aligned else array.copy()
