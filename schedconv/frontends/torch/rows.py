"""The layers that work along one axis. The other axes are flattened, so that few kernels serve many shapes."""

import math
import warnings
from typing import Any

import numpy as np

from ... import library
from ...lang.arrays import is_torch_type, type_name
from . import algorithms, tracing
from .options import flag, integer, real
from .plans import LayerRecipe, call
from .tensors import FLOATS, NUMBERS, Array, ArrayView, TensorFacts, channels_apart, describe


def linear(input: Array, weight: Array, bias: Array | None = None, *, tf32: bool = False) -> Array:
    """As `torch.nn.functional.linear`, with `tf32` as in `conv2d`."""
    return call(dense, (input, weight, bias), tf32)


def local_response_norm(input: Array, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0) -> Array:
    """As `torch.nn.functional.local_response_norm`."""
    return call(response_norm, (input,), size, real(alpha, "alpha"), real(beta, "beta"), real(k, "k"))


def softmax(input: Array, dim: int | None = None, _stacklevel: int = 3, dtype: Any = None) -> Array:
    """As `torch.nn.functional.softmax`. `dtype` is PyTorch's or NumPy's."""
    if dim is None and not tracing.is_on():  # a warning would break the graph
        dim = _implicit_dim(describe(input, "input"))
        warnings.warn(f"softmax with no dim takes dim={dim}, which PyTorch deprecates", stacklevel=_stacklevel - 1)
    return call(shares, (input,), dim, None if dtype is None else _type_name(dtype))


def dense(input: Array, weight: Array, bias: Array | None, tf32: bool) -> LayerRecipe:
    values, weights, tf32 = describe(input, "input"), describe(weight, "weight"), flag(tf32, "tf32")
    if not values.shape or len(weights.shape) not in (1, 2) or values.shape[-1] != weights.shape[-1]:
        raise RuntimeError(
            f"input of shape {values.shape} and weight of shape {weights.shape} cannot be multiplied; "
            "they must be (..., inputs) and (outputs, inputs)"
        )
    values.check_like(weights)
    values.check_type(NUMBERS)
    (*batch, length), outputs = values.shape, math.prod(weights.shape[:-1])
    rows = math.prod(batch)
    arrays = {values: values.view.reshaped((rows, length)), weights: weights.view.reshaped((outputs, length))}
    if bias is not None:
        (biases := describe(bias, "bias")).check_like(weights)
        if (
            len(biases.shape) > len(batch) + len(weights.shape) - 1
            or biases.shape[-1:] not in ((), (1,), (outputs,))
            or math.prod(biases.shape[:-1]) != 1
        ):
            raise RuntimeError(f"bias must be one number, or a row of {outputs}; it has shape {biases.shape}")
        arrays[biases] = biases.view.reshaped((outputs,) if math.prod(biases.shape) == outputs else ())
    result = ArrayView((rows, outputs)).reshaped((*batch, *weights.shape[:-1]))
    options = {"layer": library.fully_connected, "tf32": tf32 and values.dtype == "float32"}
    return LayerRecipe(algorithms.weighted, options, arrays, "NC", result)


def response_norm(input: Array, size: int, alpha: float, beta: float, k: float) -> LayerRecipe:
    image = describe(input, "input")
    if len(image.shape) < 3:
        raise ValueError(
            f"input must have a batch axis, channels and at least one more axis; it has shape {image.shape}"
        )
    options = {
        "layer": library.local_response_norm,
        "size": integer(size, "size", 1),
        "alpha": alpha,
        "beta": beta,
        "k": k,
    }
    image.check_type(FLOATS)
    layout, view, result = channels_apart(image, image.shape[1:2])
    return LayerRecipe(algorithms.rounded, options | {"layout": layout}, {image: view}, layout, result)


def shares(input: Array, dim: int | None, dtype: str | None) -> LayerRecipe:
    values = describe(input, "input")
    dim = _implicit_dim(values) if dim is None else integer(dim, "dim")
    rank = len(shape := values.shape or (1,))
    if not -rank <= dim < rank:
        raise IndexError(f"dim must be from {-rank} to {rank - 1} for input of shape {values.shape}, not {dim}")
    dim, name = dim % rank, dtype or values.dtype
    values.check_type(FLOATS if dtype is None else (*NUMBERS, "bool"))
    if name not in FLOATS:
        raise NotImplementedError(f"dtype is {name}, and softmax gives {', '.join(FLOATS)}")
    options = {"dtype": name, "channels_last": values.is_channels_last}
    if values.is_channels_last:
        view, axes = values.view.permuted((0, *range(2, rank), 1)), "N" + "DHW"[2 - rank :] + "J"
        return LayerRecipe(algorithms.softmax, options | {"axis": dim}, {values: view}, axes, values.view, name)
    flat = (math.prod(shape[:dim]), shape[dim], math.prod(shape[dim + 1 :]))[: 2 if dim == rank - 1 else 3]
    view, result = values.view.reshaped(flat), ArrayView(flat).reshaped(values.shape)
    return LayerRecipe(algorithms.softmax, options | {"axis": 1}, {values: view}, "NJW"[: len(flat)], result, name)


def _implicit_dim(values: TensorFacts) -> int:
    return 0 if len(values.shape) in (0, 1, 3) else 1


def _type_name(dtype: Any) -> str:
    return type_name(dtype if is_torch_type(dtype) else np.dtype(dtype))
