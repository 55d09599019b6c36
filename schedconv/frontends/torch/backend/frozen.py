"""Notices changes to the weights that a kernel holds as constants."""

import functools
import operator
from collections.abc import Hashable, Sequence
from typing import Any
from weakref import WeakSet

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from ....lang.arrays import is_traced
from ..parameters import all_modules, is_parameter

_pointer, _version = torch.Tensor.data_ptr, operator.attrgetter("_version")


def marks_of(tensors: Sequence[Any]) -> Hashable:
    """What changes when a tensor is replaced, or written in a way that PyTorch counts."""
    try:
        return *map(_pointer, tensors), *map(_version, tensors)
    except RuntimeError:  # a tensor that was made in inference mode has no version
        return *map(_pointer, tensors), *(each.is_inference() or each._version for each in tensors)


class Frozen:
    """A kernel's weights, watched for the writes that PyTorch does not count.

    Those are a fused optimizer's step, and a batch norm's update of its statistics, which its count of batches shows.
    """

    def __init__(self, weights: Sequence[Any]) -> None:
        # So that no other tensor takes the identity or the address of one.
        self._kept = [(each, each.detach()) for each in weights]
        self.ids, self.stepped = set(map(id, weights)), False
        modules = () if all(map(is_parameter, weights)) else all_modules()
        buffers = (vars(module).get("_buffers", {}) for module in modules)
        counters = (own.get("num_batches_tracked") for own in buffers if not self.ids.isdisjoint(map(id, own.values())))
        self._counters = [each for each in counters if each is not None]
        self._counts = marks_of(self._counters)
        _watched().add(self)

    @property
    def is_stale(self) -> bool:
        return self.stepped or marks_of(self._counters) != self._counts


@functools.cache
def _watched() -> WeakSet[Frozen]:
    watched: WeakSet[Frozen] = WeakSet()

    def hook(optimizer: Any, arguments: Any, options: Any) -> None:
        if not is_traced():  # the writes of a compiled step are counted
            written = {
                id(each) for group in optimizer.param_groups for each in group["params"] if each.grad is not None
            }
            for frozen in list(watched):
                frozen.stepped |= not written.isdisjoint(frozen.ids)

    register_optimizer_step_post_hook(hook)
    return watched
