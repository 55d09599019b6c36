"""Lowers once the kernels that are equal but for their names: in any layer, variant, schedule or algorithm."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple, TypeAlias

from ..errors import ScheduleError
from ..ir.expr import Buffer
from ..ir.forms import FEWEST_KERNELS, Form, form_of
from ..ir.program import Condition, Launch, Repack
from ..lang.algorithm.pipeline import Definition
from .excerpts import Excerpts
from .plan import Plan
from .variant import Variant

_MOST_FORMS = 1024


@dataclass(frozen=True)
class Lowered:
    launch: Launch
    wide: bool
    outline: str


Funcs: TypeAlias = Mapping[Buffer, Definition]
Inputs: TypeAlias = Mapping[Buffer, Buffer]
LowerFunc: TypeAlias = Callable[[Buffer, Plan, Funcs, Inputs, list[Repack], Variant], list[Lowered]]


class _Known(NamedTuple):
    """What a twin's lowering asked about the call with the answers, and its kernels with their repacks; both packed."""

    answers: bytes
    kernels: bytes


@lru_cache(_MOST_FORMS)
def _known(key: Hashable) -> list[_Known]:
    """The variants of a form so far."""
    return []


@dataclass(frozen=True)
class _TwinCall:
    """Answers a twin's questions as the real call would."""

    twin: Form
    form: Form
    variant: Variant

    def meets(self, condition: Condition) -> bool:
        return self.variant.would_say(self.form.unpack(self.twin.pack(condition)))


class Kernels:
    """Lowers one program's Funcs in order, each by `lower_func` or from an equal one."""

    def __init__(self, lower_func: LowerFunc, plan: Plan, funcs: Funcs, inputs: Inputs, variant: Variant) -> None:
        self._lower_func, self._plan, self._funcs, self._inputs = lower_func, plan, funcs, inputs
        self._variant, self._excerpts = variant, Excerpts(plan, funcs, inputs)
        self._names = {tensor.name for tensor in (*inputs, *plan.pipeline.definitions)}
        self.roots = [func for func in funcs if not plan.fusion(func) and func not in plan.concatenations]
        self.repacks: list[Repack] = []

    def lower(self, func: Buffer, alike: bool = True) -> list[Lowered]:
        if not (alike and len(self.roots) >= FEWEST_KERNELS and (kernels := self._from_twin(func))):
            kernels = self._lower_func(func, self._plan, self._funcs, self._inputs, self.repacks, self._variant)
        self._names.update(kernel.launch.output.name for kernel in kernels)
        return kernels

    def _from_twin(self, func: Buffer) -> list[Lowered] | None:
        """None if the Func must be lowered itself, as for an error's own words."""
        if not (form := form_of(excerpt := self._excerpts.of(func, self.repacks))):
            return None
        known = _known(form.key)
        if not (found := next((each for each in known if self._serves(form.unpack(each.answers))), None)):
            try:
                known.append(found := self._lower_twin(form))
            except (ScheduleError, RecursionError):
                return None
        kernels, repacks = form.unpack(found.kernels)
        if not self._names.isdisjoint(repack.buffer.name for repack in repacks):  # by a name of the user's
            return None
        self.repacks += repacks
        self._variant.answers |= form.unpack(found.answers)
        numbers = [self._plan.numbers[id(directive)] for directive in excerpt.causes]
        return [replace(kernel, launch=_renumbered(kernel.launch, numbers)) for kernel in kernels]

    def _serves(self, answers: Mapping[Condition, bool]) -> bool:
        return all(self._variant.would_say(condition) == answer for condition, answer in answers.items())

    def _lower_twin(self, form: Form) -> _Known:
        excerpt, twin = form.twin()
        variant, repacks = Variant(_TwinCall(twin, form, self._variant)), list(excerpt.repacks)
        kernels = self._lower_func(excerpt.root, excerpt.plan, excerpt.funcs, excerpt.inputs, repacks, variant)
        return _Known(twin.pack(variant.answers), twin.pack((kernels, repacks[len(excerpt.repacks) :])))


def _renumbered(launch: Launch, numbers: list[int]) -> Launch:
    return replace(launch, stages=tuple(replace(each, directive=numbers[each.directive]) for each in launch.stages))
