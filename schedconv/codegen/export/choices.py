"""The few programs that an exported file holds, of which the last serves every call."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from ...ir.bounds import Predicate
from ...ir.index import Size
from ...ir.program import Aligned, Call, Condition, OnHost, Program, Required, ShortSum
from ...lower import lower, usual_call
from ..cuda import print_cuda
from ..statements import Source
from ..variants import Variants


@dataclass(frozen=True)
class _Assumed:
    """Answers as the `usual` call would, but no to all outside the `kinds`. A no is never wrong, only slower."""

    usual: Call
    known: frozenset[Size]
    kinds: tuple[str, ...]

    def meets(self, condition: Condition) -> bool:
        if isinstance(condition, OnHost) or (isinstance(condition, Predicate) and condition.symbols <= self.known):
            return self.usual.meets(condition)
        if isinstance(condition, Required):  # the launcher refuses the other calls
            return True
        if isinstance(condition, ShortSum):
            return "short sums" in self.kinds
        kind = (
            "pointers" if not isinstance(condition, Predicate) else "rows" if condition.relation == "==" else "limits"
        )
        return kind in self.kinds and self.usual.meets(condition)


_KINDS = {
    "usual": ("pointers", "rows", "limits", "short sums"),
    "ragged": ("pointers", "limits", "short sums"),
    "long_sums": ("pointers", "rows", "limits"),
    "general": (),
}


@dataclass(frozen=True)
class ExportedForm:
    """A program, and all that a call must meet to use it."""

    namespace: str
    program: Program
    needs: tuple[Predicate | Aligned, ...]
    required: tuple[Required, ...]  # which no form does without

    @cached_property
    def source(self) -> Source:
        """Its CUDA."""
        return print_cuda(self.program, "static")


def choices_for(variants: Variants, known: Mapping[Size, int], bound: Collection[str]) -> list[ExportedForm]:
    """The forms to export, the fastest first. They lack the kernels that make the `bound` arrays."""
    pipeline = variants.pipeline
    on_host = frozenset(buffer.name for buffer in pipeline.inputs if buffer.name in bound or not buffer.shape)
    usual = Call({**usual_call(pipeline).sizes, **known}, {}, on_host)
    given = {buffer.name for buffer in (*pipeline.inputs, *pipeline.outputs) if buffer.name not in bound}
    choices: dict[frozenset[Condition], ExportedForm] = {}
    for name, kinds in _KINDS.items():
        if name == "long_sums" and not any(isinstance(need, ShortSum) for needs in choices for need in needs):
            continue
        program = lower(pipeline, variants.schedule, variants.arch, _Assumed(usual, frozenset(known), kinds))
        program = replace(program, launches=tuple(each for each in program.launches if each.output.name not in bound))
        met = [condition for condition, answer in program.conditions.items() if answer]
        needs: list[Predicate | Aligned] = [c for c in met if isinstance(c, Aligned) and c.name in given]
        tests = [c for c in met if isinstance(c, Predicate) and not c.symbols <= known.keys()]
        needs += [test for test in tests if not isinstance(test, Required)]
        required = tuple(test for test in tests if isinstance(test, Required))
        choice = ExportedForm(name if needs else "general", program, tuple(needs), required)
        choices.setdefault(frozenset(needs), choice)
        if not needs:
            break
    return list(choices.values())
