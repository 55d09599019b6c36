"""Tells the arrays of NumPy, CuPy and PyTorch apart, and does for each what the three spell differently.

It imports neither CuPy nor PyTorch: whoever holds an array of one has imported it. Only `to_host` waits for the GPU.
"""

import functools
import sys
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, ParamSpec, TypeVar

import numpy as np
from numpy.typing import NDArray

from ..errors import ArgumentError
from ..ir.expr import DType
from ..ir.ops import BFLOAT16

P = ParamSpec("P")
R = TypeVar("R")


def is_torch(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def is_cupy(value: object) -> bool:
    cupy = sys.modules.get("cupy")
    return cupy is not None and isinstance(value, cupy.ndarray)


def on_device(value: Any) -> bool:
    return is_cupy(value) or (is_torch(value) and value.is_cuda)


def is_captured(value: Any) -> bool:
    """Whether work on the array now goes into a CUDA graph, so that the host cannot wait for its values."""
    if is_cupy(value):
        with value.device:
            return bool(sys.modules["cupy"].cuda.get_current_stream().is_capturing())
    return on_device(value) and sys.modules["torch"].cuda.is_current_stream_capturing()


def gpu_of(values: Iterable[Any]) -> int:
    """The GPU of the first value that is on one, or else CuPy's current one."""
    cupy = sys.modules["cupy"]
    for value in values:
        if isinstance(value, cupy.ndarray):
            return int(value.data.device_id)
        if getattr(value, "is_cuda", False):
            return int(value.get_device())
    return int(cupy.cuda.runtime.getDevice())


def has_gpu_tensor(values: Iterable[Any]) -> bool:
    """Whether one of the values is PyTorch's and on a GPU."""
    for value in values:  # noqa: SIM110, since a generator would slow each call that names a stream
        if getattr(value, "is_cuda", False) and is_torch(value):
            return True
    return False


def signature(value: Any) -> Hashable:
    """All that a check can see of an array but its values. This is on the path of each call of a layer."""
    if value is None:
        return None
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype, value.device, value.requires_grad and torch.is_grad_enabled()
    if isinstance(value, np.ndarray) or is_cupy(value):
        return value.shape, value.strides, value.dtype
    return type(value).__name__


def is_packed(array: Any) -> bool:
    """Whether the array's memory holds just its values, in C order."""
    if is_torch(array):
        return bool(array.is_contiguous() and not array.is_conj())
    return bool(array.flags.c_contiguous and array.dtype.isnative)


def needs_gradient(value: Any) -> bool:
    """Whether autograd follows the value, in either mode."""
    if not is_torch(value):
        return False
    torch = sys.modules["torch"]
    if value.requires_grad and torch.is_grad_enabled():
        return True
    return in_special_mode() and torch.autograd.forward_ad.unpack_dual(value).tangent is not None


def in_special_mode() -> bool:
    """Whether tensors may have tangents, or be followed by a tracer or a transform. It is quicker than asking one."""
    if (module := sys.modules.get("torch.autograd.forward_ad")) is None:
        return False
    if getattr(module, "_current_level", 0) >= 0:
        return True
    core = sys.modules["torch"]._C
    return bool(core._is_tracing() or core._are_functorch_transforms_active() or core._len_torch_dispatch_stack())


def refuse_tracers(values: Iterable[Any]) -> None:
    """Refuses tensors under a tracer, which would take a kernel's result for a constant, or under `torch.func`."""
    if not (in_special_mode() and any(map(is_torch, values))):
        return
    core = sys.modules["torch"]._C
    if core._are_functorch_transforms_active():
        raise ArgumentError("kernels do not run under vmap or torch.func's transforms; use a loop, or torch.autograd")
    keys = core._TorchDispatchModeKey
    if core._is_tracing() or any(core._get_dispatch_mode(key) is not None for key in (keys.PROXY, keys.FAKE)):
        raise ArgumentError(
            "torch.jit.trace, torch.export and make_fx cannot record a kernel's call; use torch.compile, or nn's layers"
        )


def detached(value: Any) -> Any:
    return value.detach() if is_torch(value) else value


def is_traced() -> bool:
    """Whether `torch.compile` is reading the caller."""
    compiler = sys.modules.get("torch.compiler")
    return compiler is not None and hasattr(compiler, "is_dynamo_compiling") and compiler.is_dynamo_compiling()


def untraced(function: Callable[P, R]) -> Callable[P, R]:
    """The function, as one that `torch.compile` runs between its graphs. It would otherwise trace our compiler."""

    def call(*arguments: P.args, **options: P.kwargs) -> R:
        return (sys.modules["torch"].compiler.disable(function) if is_traced() else function)(*arguments, **options)

    call.__code__ = call.__code__.replace(co_name=function.__name__)  # each has a cache and a limit of its own there
    return functools.wraps(function)(call)


def autocast_type(value: Any) -> Any:
    """The type that `torch.autocast` multiplies this array in, or None where that is off or leaves it alone."""
    if not (is_torch(value) and value.is_floating_point() and value.element_size() < 8) or value.is_meta:
        return None
    torch, device = sys.modules["torch"], value.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None


def mark_written(out: Any) -> None:
    """Bumps the version of each tensor of `out=`, so that autograd refuses a value that it saved before the call."""
    if (torch := sys.modules.get("torch")) is None:
        return
    for array in out if isinstance(out, (tuple, list)) else (out,):
        if isinstance(array, torch.Tensor) and not array.is_inference():  # which has no version
            torch.autograd.graph.increment_version(array)


def is_torch_type(dtype: object) -> bool:
    return str(dtype).startswith("torch.")


def type_name(dtype: object) -> str:
    """The name of an array's type, such as "float32", whatever its library and byte order."""
    return getattr(dtype, "name", None) or str(dtype).rpartition(".")[2]


def numpy_type(dtype: Any) -> DType:
    """An array's type as NumPy's, in the machine's byte order. One that NumPy lacks comes as `void`."""
    if isinstance(dtype, np.dtype):
        return dtype if dtype.isnative else dtype.newbyteorder()
    try:
        return np.dtype(type_name(dtype))
    except TypeError:
        return np.dtype("void")


@functools.cache
def torch_type(dtype: DType) -> Any:
    return getattr(sys.modules["torch"], dtype.name)


def to_host(array: Any) -> Any:
    """The array as NumPy's, which shares the memory of one on the host."""
    if is_cupy(array):
        return array.get()
    if not is_torch(array):
        return array
    torch, tensor = sys.modules["torch"], array.detach().cpu().resolve_conj().resolve_neg()
    # PyTorch hands over bfloat16 only as bits.
    return tensor.view(torch.int16).numpy().view(BFLOAT16) if tensor.dtype is torch.bfloat16 else tensor.numpy()


def is_view(host: NDArray[Any], array: Any) -> bool:
    """Whether NumPy's form of the array is the array's own memory, and no copy."""
    return host is array or (is_torch(array) and array.is_cpu and array.data_ptr() == host.ctypes.data)


def like_inputs(result: NDArray[Any], inputs: Iterable[Any]) -> Any:
    """A host result, in the library of the first input that is not NumPy's."""
    for value in inputs:
        if is_torch(value):
            return _to_torch(result).to(value.device)
        if is_cupy(value):
            return sys.modules["cupy"].asarray(result)
        if not isinstance(value, np.ndarray | np.generic) and hasattr(value, "__array_namespace__"):
            library = value.__array_namespace__()
            # NumPy will not export bfloat16 by DLPack.
            return library.asarray(result) if result.dtype == BFLOAT16 else library.from_dlpack(result)
    return result


def _to_torch(array: NDArray[Any]) -> Any:
    torch = sys.modules["torch"]
    if array.dtype == BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def write_out(out: Any, view: NDArray[Any], result: NDArray[Any]) -> Any:
    """Copies a host result to `out`: by its own library, or else through NumPy's `view` of it."""
    if is_torch(out):
        out.detach()[...] = like_inputs(result, [out])
    elif is_cupy(out):
        out[...] = like_inputs(result, [out])
    else:
        view[...] = result
    return out


def empty(like: Any, shape: Sequence[int], dtype: DType) -> Any:
    """A new array in the library of `like`, and on its device."""
    if is_torch(like):
        return like.new_empty(shape, dtype=torch_type(dtype))
    if is_cupy(like):
        with like.device:
            return sys.modules["cupy"].empty(shape, dtype)
    return np.empty(shape, dtype)


def copied(array: Any) -> Any:
    """A copy in the same layout."""
    return array.clone() if is_torch(array) else array.copy(order="K")


def flipped(array: Any) -> Any:
    """A copy, reversed on every axis."""
    if is_torch(array):
        # PyTorch cannot flip its wider unsigned types.
        signed = getattr(sys.modules["torch"], type_name(array.dtype).removeprefix("u"))
        axes = tuple(range(array.ndim))
        return array.flip(axes) if signed is array.dtype else array.view(signed).flip(axes).view(array.dtype)
    return array[(*[slice(None, None, -1)] * array.ndim, ...)].copy()


def padded(array: Any, widths: Sequence[tuple[int, int]]) -> Any:
    """A copy with this many zeros before and after each axis."""
    spans = [(before, before + length, after) for length, (before, after) in zip(array.shape, widths)]
    result = empty(array, [end + after for _, end, after in spans], numpy_type(array.dtype))
    result[...] = 0
    result[tuple(slice(start, end) for start, end, _ in spans)] = array
    return result


def permuted(order: tuple[int, ...], array: Any) -> Any:
    """A view with its axes in this order."""
    return array.permute(*order) if hasattr(array, "permute") else array.transpose(order)
