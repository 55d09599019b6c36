"""The kernels that drop-in calls use: `watch`, which shows them, and the cache that keeps them."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from ..lang.algorithm.pipeline import Outputs
from ..runtime.devices import TARGETS, target_of
from ..runtime.kernel import Kernel, compile
from ..runtime.recent import Recent
from ..runtime.target import Device

_MOST_KERNELS = 512


class Watching(NamedTuple):
    device: Device | None = None
    quick_arch: Callable[[], str | None] = TARGETS["cuda"].quick_arch  # of that device's target
    lists: tuple[list[Kernel], ...] = ()  # of each `watch` that is open


_WATCHING: ContextVar[Watching] = ContextVar("watching", default=Watching())  # noqa: B039


@contextmanager
def watch(*, device: Device | None = None) -> Iterator[list[Kernel]]:
    """Yields a list that gains each kernel which a drop-in call inside the block uses, once, in order.

    `device` is as in `sc.compile`. Other threads are not affected.
    """
    outer = _WATCHING.get()
    kernels: list[Kernel] = []
    inner = outer if device is None else outer._replace(device=device, quick_arch=target_of(device).quick_arch)
    token = _WATCHING.set(inner._replace(lists=(*outer.lists, kernels)))
    try:
        yield kernels
    finally:
        _WATCHING.reset(token)


def watching() -> Watching:
    return _WATCHING.get()


def used(kernel: Kernel, by: Watching | None = None) -> Kernel:
    """Shows a kernel to whoever watches in this thread, or else `by` another."""
    for kernels in (by or _WATCHING.get()).lists:
        if kernel not in kernels:
            kernels.append(kernel)
    return kernel


def asked_device() -> Device | None:
    return _WATCHING.get().device


def place() -> Hashable:
    """What a kernel compiled now would be for: the architecture of the hardware, or else the device asked for."""
    watching = _WATCHING.get()
    return watching.quick_arch() or watching.device


_KERNELS: Recent[Kernel] = Recent(_MOST_KERNELS)


def compiled(key: Hashable, algorithm: Callable[[], Outputs], sizes: Mapping[Any, int] | None = None) -> Kernel:
    """The kernel for `key`, which must tell apart all that `algorithm` depends on. Mind that 1 == 1.0 == True.

    `algorithm` is called only if there is none yet, and `sizes` then says which sizes to choose the schedule for.
    The caller tells `used` when it runs the kernel.
    """
    key = key, place()
    return _KERNELS.get(key) or _KERNELS.add(key, compile(algorithm(), device=asked_device(), sizes=sizes))
