"""Checks the arguments that are not arrays, with PyTorch's exception types."""

import operator
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

Ints: TypeAlias = int | Sequence[int]


def integer(value: Any, name: str, least: int | None = None) -> int:
    try:
        number = operator.index(None if isinstance(value, bool) else value)  # type: ignore[arg-type]
    except TypeError:
        raise TypeError(f"{name} takes whole numbers, not {value!r}") from None
    if least is not None and number < least:
        raise RuntimeError(f"{name} must be {least} or more, not {number}")
    return number


def integers(value: Any, name: str, rank: int, least: int = 1) -> tuple[int, ...]:
    """One for each of `rank` spatial axes."""
    numbers = tuple(integer(one, name, least) for one in (value if isinstance(value, tuple | list) else (value,)))
    if len(numbers) not in (1, rank):
        raise RuntimeError(f"{name} takes one number, or one for each of the {rank} spatial axes, not {value!r}")
    return numbers * (rank // len(numbers))


def flag(value: object, name: str) -> bool:
    if not isinstance(value, (bool, np.bool_)):  # PyTorch 2.4 cannot trace a union
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def real(value: Any, name: str) -> float:
    # `torch.compile` cannot look up an attribute of a symbolic number.
    if not isinstance(value, (int, float)) and not hasattr(value, "__float__"):
        raise TypeError(f"{name} must be a number, not {value!r}")
    return float(value)
