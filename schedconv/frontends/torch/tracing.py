"""Shows a call to PyTorch's tracers as one operator. `torch.compile` reads this code, so it keeps to plain Python."""

from collections.abc import Callable
from typing import Any

from .tensors import Array

# `operators` sets both, once PyTorch is imported.
torch: Any = None
OPERATORS: dict[str, Any] = {}  # by the name of the function that checks the call


def is_on() -> bool:
    """Whether PyTorch needs to see the call. Other calls skip its dispatcher, which is slow."""
    return torch is not None and bool(
        torch.compiler.is_dynamo_compiling()
        or torch._C._len_torch_dispatch_stack()  # export and `make_fx` trace under a dispatch mode
        or torch._C._is_tracing()  # `torch.jit.trace`
    )


def autocasts() -> bool:
    return torch is not None and bool(torch._C._is_any_autocast_enabled())


def record(
    check: Callable[..., Any], arrays: tuple[Array, ...], options: tuple[object, ...], run: Callable[..., Any]
) -> Any:
    """Calls the operator. A call that cannot be part of a graph goes to `run`, outside it."""
    input, *others = arrays
    dynamo = torch.compiler.is_dynamo_compiling()
    # To Dynamo a NumPy integer is an array, whose value it does not know.
    if isinstance(input, torch.Tensor) and (not dynamo or _is_plain(options)):
        others = [
            array if array is None or isinstance(array, torch.Tensor) else torch.as_tensor(array, device=input.device)
            for array in others
        ]
        return OPERATORS[check.__name__](input, *others, *options)
    return (torch.compiler.disable(run) if dynamo else run)(check, arrays, options)


def _is_plain(option: object) -> bool:
    if isinstance(option, (tuple, list)):
        return all(_is_plain(each) for each in option)
    return option is None or isinstance(option, (int, float, str))
