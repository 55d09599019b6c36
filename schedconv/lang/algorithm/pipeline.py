"""The Funcs behind an output, each brought to the form of one loop nest."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeAlias

from ...errors import AlgorithmError
from ...ir import expr as ir
from ...ir.expr import Access, Buffer, Expr, Known, Reduce
from ...ir.index import Size, Var
from ...ir.ops import choice_of, is_float
from .recurrences import Recurrence
from .sums import without_unused_bits
from .tensors import Defined, Func

Outputs: TypeAlias = Func | Sequence[Func]
_MOST_MIXED = 32


@dataclass(frozen=True, eq=False)
class Definition:
    """A Func whose own `reductions` all run over the same axes. `result` reads each as its `accumulator`.

    `siblings` are other outputs that are stored at the same points, each with its own result. One with a `recurrence`
    has no reductions, and its result reads the states.
    """

    buffer: Buffer
    axes: tuple[Var, ...]
    reductions: tuple[Reduce, ...]
    accumulators: tuple[Buffer, ...]
    result: Expr
    siblings: tuple[tuple[Buffer, Expr], ...] = ()
    recurrence: Recurrence | None = None

    @property
    def outputs(self) -> tuple[Buffer, ...]:
        return self.buffer, *(buffer for buffer, _ in self.siblings)

    @property
    def reduced(self) -> tuple[Var, ...]:
        return self.reductions[0].axes if self.reductions else ()

    @property
    def ranks(self) -> bool:
        return any(each.op == "rank" for each in self.reductions)

    @property
    def is_exact(self) -> bool:
        """Whether the order of the terms changes no result."""
        return not any(each.op == "add" and is_float(each.dtype) for each in self.reductions)

    @cached_property
    def mixed(self) -> Var | None:
        """The axis that numbers the outputs of a butterfly: each chooses one of the results of the same reads."""
        if self.reductions or self.recurrence or self.buffer.dtype.kind != "c":
            return None
        chosen = {choice_of(node) for node in ir.nodes(self.result)}
        data = (read for read in self.reads() if not isinstance(read.buffer, Known))
        moving = {symbol for read in data for position in read.indices for symbol in position.symbols}
        short = (axis for axis in self.axes if axis.extent.fixed and 1 < axis.extent.const <= _MOST_MIXED)
        return next((axis for axis in short if axis in chosen and axis not in moving), None)

    @cached_property
    def looked_up(self) -> tuple[Var, ...]:
        """The variables of its reads through data."""
        lookups = (node for root in self.exprs for node in ir.nodes(root) if isinstance(node, ir.Lookup))
        return tuple({var: None for node in lookups for var in node.vars})

    @property
    def exprs(self) -> tuple[Expr, ...]:
        """The terms, and then what is computed once at each point."""
        terms = (reduction.term for reduction in self.reductions)
        carried = (each.value for each in self.recurrence.carried) if self.recurrence else ()
        return *terms, *carried, self.result, *(result for _, result in self.siblings)

    @property
    def body(self) -> Expr:
        """The Func's value as one expression."""
        assert not self.recurrence
        return replace_reads(self.result, dict(zip(self.accumulators, self.reductions)))

    def map(self, change: Callable[[Expr], Expr]) -> Definition:
        reductions = tuple(replace(reduction, term=change(reduction.term)) for reduction in self.reductions)
        siblings = tuple((buffer, change(result)) for buffer, result in self.siblings)
        made = replace(self, reductions=reductions, result=change(self.result), siblings=siblings)
        return replace(made, recurrence=self.recurrence.map(change)) if self.recurrence else made

    def reads(self) -> Iterator[Access]:
        return iter(self._reads)

    @cached_property
    def _reads(self) -> tuple[Access, ...]:
        return tuple(read for root in self.exprs for read in tensor_reads(root))

    @cached_property
    def tensors(self) -> tuple[Buffer, ...]:
        """The inputs and Funcs that it reads."""
        return tuple({read.buffer: None for read in self._reads})


@dataclass(frozen=True, eq=False)
class Pipeline:
    outputs: tuple[Buffer, ...]
    several: bool  # results come as a tuple, even one of one
    inputs: tuple[Buffer, ...]
    funcs: tuple[Defined, ...]  # as written, producers first
    definitions: dict[Buffer, Definition]  # with lifted reductions too, producers first
    sizes: tuple[Size, ...]

    @property
    def output(self) -> Buffer:
        """The one that directives aim at by default."""
        return self.outputs[0]

    @property
    def given(self) -> tuple[Buffer, ...]:
        """The inputs that a caller gives."""
        return tuple(buffer for buffer in self.inputs if not isinstance(buffer, Known))

    @property
    def constants(self) -> dict[str, Any]:
        """The values of the other inputs, by name."""
        return {buffer.name: buffer.values for buffer in self.inputs if isinstance(buffer, Known)}

    @property
    def name(self) -> str:
        return " and ".join(output.name for output in self.outputs)


def reads(root: Expr) -> Iterator[Access]:
    return (node for node in ir.nodes(root) if isinstance(node, Access))


def tensor_reads(root: Expr) -> Iterator[Access]:
    """The reads of inputs and Funcs, and not of accumulators, states or literal tables."""
    return (read for read in reads(root) if read.buffer.space not in ("registers", "literal"))


def replace_reads(root: Expr, values: dict[Buffer, Expr]) -> Expr:
    return ir.rewrite(root, lambda node: values.get(node.buffer, node) if isinstance(node, Access) else node)


def pipeline_of(func: object) -> Pipeline:
    given = tuple(func) if isinstance(func, tuple | list) else (func,)
    outputs = tuple(one._buffer for one in given if isinstance(one, Func))
    if not given or len(outputs) < len(given):
        raise AlgorithmError(f"expected an sc.Func to compute, or a tuple of them, not {func!r}")
    if twice := [output.name for output, count in Counter(outputs).items() if count > 1]:
        raise AlgorithmError(f"{twice[0]} is among the outputs twice; name it once")
    tensors = tensors_behind(outputs)
    names: set[str] = set()
    for tensor in tensors:
        if tensor.name in names:
            raise AlgorithmError(f"two inputs or Funcs are named {tensor.name!r}; rename one")
        names.add(tensor.name)
    funcs = tuple(tensor for tensor in tensors if isinstance(tensor, Defined))
    definitions: dict[Buffer, Definition] = {}
    for defined in funcs:
        _define(defined, definitions, names)
    inputs = tuple(tensor for tensor in tensors if not isinstance(tensor, Defined))
    sizes = sizes_of(inputs, definitions.values())
    return Pipeline(outputs, isinstance(func, tuple | list), inputs, funcs, definitions, sizes)


def part_of(pipeline: Pipeline, output: Buffer) -> Pipeline:
    """The algorithm of one of its Funcs."""
    read = {output}
    for func, definition in reversed(pipeline.definitions.items()):
        if func in read:
            read.update(each.buffer for each in definition.reads())
    definitions = {func: definition for func, definition in pipeline.definitions.items() if func in read}
    inputs, funcs = tuple(filter(read.__contains__, pipeline.inputs)), tuple(filter(read.__contains__, pipeline.funcs))
    return Pipeline((output,), False, inputs, funcs, definitions, sizes_of(inputs, definitions.values()))


def sizes_of(inputs: Iterable[Buffer], definitions: Iterable[Definition]) -> tuple[Size, ...]:
    indices = [extent for tensor in inputs for extent in tensor.shape]
    for definition in definitions:
        indices += [axis.extent for axis in definition.axes + definition.reduced + definition.looked_up]
        indices += [each.place for each in definition.reductions if each.place]
        indices += [i for root in definition.exprs for node in ir.nodes(root) for i in ir.own_indices(node)]
    return tuple({atom: None for position in indices for atom in position.atoms() if isinstance(atom, Size)})


def tensors_behind(outputs: Sequence[Buffer]) -> list[Buffer]:
    """The outputs and all the tensors that they read, producers first."""

    def below(tensor: Buffer | None) -> Sequence[Buffer]:
        return outputs if tensor is None else tensor.tensors if isinstance(tensor, Defined) else ()

    walk: Any = ir.nodes  # which serves any graph
    return list(walk(None, below))[:-1]


def reduction_name(func: Buffer, reduction: Reduce) -> str:
    """A name for one of the Func's reductions, such as `blur_sum` or `pool_max`."""
    return f"{func.name}_{'sum' if reduction.op == 'add' else reduction.op.removesuffix('imum')}"


def _can_share(one: Reduce, other: Reduce) -> bool:
    """Whether one nest can make both. A rank has loops of its own."""
    return set(one.axes) == set(other.axes) and "rank" not in (one.op, other.op)


def _define(func: Defined, definitions: dict[Buffer, Definition], names: set[str]) -> None:
    """Keeps the first reduction and those beside it over the same axes, and lifts every other into a Func."""
    reductions: list[Reduce] = []
    accumulators: list[Buffer] = []

    def lift(node: Expr) -> Expr:
        if not isinstance(node, Reduce):
            return node
        name = next(name for n in range(1, len(names) + 2) if (name := f"{func.name}_{n}") not in names)
        names.add(name)
        free = ir.free_axes(node)
        axes = (*(a for a in free if a not in func.axes), *(a for a in func.axes if a in free))
        lifted = Defined.of(name, axes, node)
        _define(lifted, definitions, names)
        return lifted[axes]

    def keep(node: Expr) -> Expr:
        if not isinstance(node, Reduce) or (reductions and not _can_share(node, reductions[0])):
            return lift(node)
        reductions.append(replace(node, term=ir.rewrite(node.term, lift, ir.strict_children)))
        accumulators.append(Buffer(reduction_name(func, node), node.dtype, (), "registers"))
        return accumulators[-1][()]

    if func.recurrence:
        recurrence = func.recurrence.map(lambda root: ir.rewrite(without_unused_bits(root), lift, ir.strict_children))
        definitions[func] = Definition(func, func.axes, (), (), recurrence.carried[0].state[[0]], (), recurrence)
        return
    result = ir.rewrite(without_unused_bits(func.body), keep, ir.strict_children)
    definitions[func] = Definition(func, func.axes, tuple(reductions), tuple(accumulators), result)
