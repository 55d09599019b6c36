"""Takes adjoints from Func to Func, readers first."""

import functools
import itertools
import math
import operator
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from ...ir import expr as ir
from ...ir.bounds import equal, highest, lowest
from ...ir.expr import Access, Border, Buffer, Const, DType, IndexValue, Lookup, Op, Reduce
from ...ir.index import Var, flatten, fold, index, product, unflatten
from ...ir.text import axis_names
from ...lang.algorithm import functions as sc
from ...lang.algorithm import types
from ...lang.algorithm.conditions import all_of, conditions_of
from ...lang.algorithm.pipeline import reads, reduction_name, tensors_behind
from ...lang.algorithm.places import first_extreme
from ...lang.algorithm.recurrences import find_recurrence
from ...lang.algorithm.tensors import Defined
from ...lang.algorithm.values import Axis, Expr
from .butterflies import is_one_read, mixed_axis, transposed
from .gather import Push, gathered, named_apart
from .rules import SINGULAR, Adjoint, active_nodes, as_condition, chain, is_continuous

Modes = tuple[str | None, ...]
_WIDEST_MARGIN = 4096  # of a border whose cells are gathered, and then folded back


class Backward:
    """One pass of reverse mode. `active` are the tensors whose values follow the `wanted` ones smoothly."""

    def __init__(self, outputs: Sequence[Buffer], wanted: Sequence[Buffer], others: Sequence[Buffer]) -> None:
        self._names = {tensor.name for tensor in tensors_behind([*outputs, *wanted, *others])}
        self._outputs, self._wanted, self._tensors = outputs, wanted, tensors_behind(outputs)
        self._reserved = {tensor: self.name(f"d_{tensor.name}") for tensor in dict.fromkeys(wanted)}
        self._pushes: dict[Buffer, list[tuple[Modes, Push]]] = defaultdict(list)
        self._made: dict[Buffer, Defined] = {}
        self.active = set(wanted)
        for func in (each for each in self._tensors if isinstance(each, Defined) and is_continuous(each.dtype)):
            if self._follows(func.body):
                self.active.add(func)

    def _follows(self, root: ir.Expr) -> bool:
        """Whether the value follows an active tensor smoothly. A reduction does if its term does."""
        stand_in = Buffer("reduction", types.FLOAT32, ())

        def visit(node: ir.Expr) -> ir.Expr:
            smooth = isinstance(node, Reduce) and is_continuous(node.dtype) and self._follows(node.term)
            return stand_in[()] if smooth else node

        return bool(active_nodes(ir.rewrite(root, visit, ir.strict_children), self.active | {stand_in}))

    def run(self, seeds: Iterable[tuple[Buffer, Buffer | None]]) -> list[Defined | None]:
        """For each wanted tensor its gradient, or None if no adjoint reaches it. A seed of None is 1."""
        for output, seed in seeds:
            axes = self._axes(output)
            value = Expr(seed[axes] if seed else Const.of(1, output.dtype))
            adjoint = Adjoint(sc.cast(value, types.widened(output.dtype)))
            self._push(output[axes], axes, adjoint)
        # A product's adjoint may be rounded to its factors' type where it has come through that type anyway.
        came: dict[Buffer, set[DType]] = defaultdict(set, {output: {output.dtype} for output in self._outputs})
        for tensor in reversed(self._tensors):
            own = {tensor.dtype} if tensor.dtype.itemsize == 2 else came[tensor]
            for source in tensor.tensors if isinstance(tensor, Defined) else ():
                came[source] |= own
            self._visit(tensor, *(own if own == {_narrow_type(tensor)} else [tensor.dtype]))
        return [self._made.get(tensor) for tensor in self._wanted]

    def name(self, stem: str) -> str:
        name = next(name for n in itertools.count(1) if (name := f"{stem}{n if n > 1 else ''}") not in self._names)
        self._names.add(name)
        return name

    def _push(self, read: Access | Lookup, loops: Sequence[Var], adjoint: Adjoint) -> None:
        lookup, access = (read, read.value) if isinstance(read, Lookup) else (None, read)
        assert isinstance(access, Access)
        if access.buffer in self.active:
            modes = tuple(None if mode == "constant" else mode for mode in access.modes)
            self._pushes[access.buffer].append((modes, Push(tuple(loops), access.indices, lookup, adjoint)))

    def _axes(self, tensor: Buffer) -> tuple[Var, ...]:
        """The axes of a tensor's adjoint. An input's are named for the loops that reach furthest along them."""
        if isinstance(tensor, Defined):
            return tuple(named_apart(tensor.axes))
        names, place = axis_names(len(tensor.shape)), self._pushes[tensor][0][1].place
        for d, position in enumerate(place):
            loops = [atom for atom in position.terms if isinstance(atom, Var) and not atom.looked_up]
            reach = {loop: loop.extent.range[1] * abs(position.terms[loop]) for loop in loops}
            names[d] = max(reach, key=reach.__getitem__).name if loops else names[d]
        return tuple(named_apart(map(Var, names, tensor.shape)))

    def _visit(self, tensor: Buffer, dtype: DType) -> None:
        """Adds up what has reached the tensor, keeps that in `dtype`, and hands it on."""
        if not self._pushes.get(tensor):
            return
        axes, name = self._axes(tensor), self._reserved.get(tensor) or self.name(f"d_{tensor.name}")
        pushes = self._pushes.pop(tensor)
        total, partial = self._total(tensor, pushes, axes), any(push.adjoint.conditions for _, push in pushes)
        if tensor in self._reserved:
            self._made[tensor] = Defined.of(name, axes, types.convert(total._node, tensor.dtype))
        if not isinstance(tensor, Defined) or not self._follows(tensor.body):
            return
        if tensor.recurrence:
            self._through_recurrence(tensor, axes, total, self.name(name) if tensor in self._reserved else name)
            return
        if _is_copy(total._node, axes) or (mixed_axis(tensor) and is_one_read(total._node)):
            value = Expr(ir.substitute(total._node, dict(zip(axes, tensor.axes))))
        else:
            made = self._made.get(tensor) or Defined.of(name, axes, types.convert(total._node, dtype))
            value = sc.cast(Expr(made[tensor.axes]), types.widened(tensor.dtype))
        self._through(tensor, Adjoint(value), partial, dtype)

    def _total(self, tensor: Buffer, pushes: Sequence[tuple[Modes, Push]], axes: Sequence[Var]) -> Expr:
        """What reaches the element at these axes. A border's cells gather too, and then fold back."""
        terms, bordered = list[Expr](), defaultdict[Modes, list[Push]](list)
        for modes, push in pushes:
            margins = _margins(push, modes, tensor)
            if any(map(any, margins)) and max(map(max, margins)) <= _WIDEST_MARGIN:
                bordered[modes].append(push)
                continue
            each = zip(modes, push.place, tensor.shape, margins)
            place = tuple(fold(mode, at, n) if mode and any(margin) else at for mode, at, n, margin in each)
            terms.append(self._gathered(tensor, push._replace(place=place), axes))
        terms += (self._folded_back(tensor, modes, group, axes) for modes, group in bordered.items())
        return functools.reduce(operator.add, terms)

    def _gathered(self, tensor: Buffer, push: Push, axes: Sequence[Var]) -> Expr:
        """What one push brings to an element. Where a stride skips elements, only the others get a sum."""
        whole, push = gathered(push, axes), push._replace(place=tuple(at.rebuild(index) for at in push.place))
        strides = [1 if at.has_data else at.stride or 1 for at in push.place]
        if set(strides) <= {1} or not isinstance(whole._node, Reduce):
            return whole
        own = [Var(axis.name, axis.extent.ceil_div(n)) for axis, n in zip(axes, strides)]
        value = gathered(push._replace(place=tuple(at // n for at, n in zip(push.place, strides))), own)
        made = Defined.of(self.name(f"d_{tensor.name}_strided"), tuple(own), types.convert(value._node, tensor.dtype))
        hits = (as_condition(equal(index(a) % n, at.const % n)) for a, at, n in zip(axes, push.place, strides) if n > 1)
        value = sc.cast(Expr(made[[index(axis) // n for axis, n in zip(axes, strides)]]), whole.dtype)
        return Adjoint(value).where(*hits).or_zero

    def _folded_back(self, tensor: Buffer, modes: Modes, pushes: Sequence[Push], axes: Sequence[Var]) -> Expr:
        each = zip(*(_margins(push, modes, tensor) for push in pushes))
        margins = [(int(max(before for before, _ in own)), int(max(after for _, after in own))) for own in each]
        wide = [Var(axis.name, axis.extent + sum(margin)) for axis, margin in zip(axes, margins)]
        places = (tuple(at + before for at, (before, _) in zip(push.place, margins)) for push in pushes)
        value = functools.reduce(operator.add, (gathered(p._replace(place=at), wide) for p, at in zip(pushes, places)))
        for d in (d for d, margin in enumerate(margins) if any(margin)):
            (before, after), axis, mode = margins[d], axes[d], modes[d]
            padded, wide[d] = Defined.of(self.name(f"d_{tensor.name}_padded"), tuple(wide), value._node), axis
            value = Expr(padded[[*wide[:d], index(axis) + before, *wide[d + 1 :]]])
            for start, count in ((index(0), before), (axis.extent + before, after)):
                (cell,) = named_apart([Var("cell", index(count))], (each.name for each in axes))
                home = Expr(IndexValue(fold(mode or "", start + cell - before, axis.extent)))
                if count:
                    own = Expr(padded[[*wide[:d], start + cell, *wide[d + 1 :]]])
                    value += sc.sum(own, Axis(cell), where=(home <= Axis(axis)) & (home >= Axis(axis)))
        return Expr(ir.substitute(value._node, dict(zip(wide, axes))))

    def _through(self, func: Defined, adjoint: Adjoint, partial: bool, dtype: DType) -> None:
        """Hands a Func's adjoint on to what it reads. A `partial` one has zeros that stand for no gradient at all."""
        if mixed := mixed_axis(func):
            for push in transposed(func, mixed, adjoint.value, self.active, self.name):
                self._push(*push)
            return
        if isinstance(whole := func.body, Reduce):
            loops, stored = func.axes + whole.axes, None
            body, lifted = self._lifted(whole.term, func, loops)
            adjoint = adjoint if whole.op == "add" else adjoint.where(self._is_chosen(func, replace(whole, term=body)))
        else:
            loops, stored = func.axes, func[func.axes]
            body, lifted = self._lifted(whole, func, loops)
        singular = partial and any(isinstance(node, Op) and node.name in SINGULAR for node in ir.nodes(body))
        for read, own in chain(body, adjoint, self.active, stored):
            idle = (adjoint.value == 0) & sc.isnan(own.value)
            self._push(read, loops, own.where(~idle) if singular else own)
        for inner in reversed(lifted):  # narrow adjoints stay narrow, as tensor cores need
            self._visit(inner, dtype if dtype.itemsize == 2 and inner.dtype == types.FLOAT32 else inner.dtype)

    def _lifted(self, root: ir.Expr, func: Defined, loops: Sequence[Var]) -> tuple[ir.Expr, list[Defined]]:
        """The expression with a Func for each reduction in it, and those."""
        made: list[Defined] = []

        def lift(node: ir.Expr) -> ir.Expr:
            if not isinstance(node, Reduce):
                return node
            free = ir.free_axes(node)
            axes = tuple(loop for loop in loops if loop in free)
            made.append(inner := Defined.of(self.name(reduction_name(func, node)), axes, node))
            self.active |= {inner} if is_continuous(node.dtype) and self._follows(node.term) else set()
            return inner[axes]

        return ir.rewrite(root, lift, ir.strict_children), made

    def _is_chosen(self, func: Defined, reduction: Reduce) -> Expr:
        """Whether a term is the first that gives the extreme or the rank."""
        extents = [axis.extent for axis in reduction.axes]
        (step,) = named_apart([Var("step", product(extents))], (axis.name for axis in func.axes))
        conditions, value = conditions_of(reduction.op, reduction.term)
        if reduction.op == "rank":  # computed again, a term may round otherwise
            value = sc.select(Expr(value) == (own := Expr(func[func.axes])), 0, abs(Expr(value) - own))._node
        at = dict(zip(reduction.axes, unflatten(index(step), extents)))
        where = ir.substitute(all_of(conditions), at) if conditions else None
        first = first_extreme(reduction.op.replace("rank", "minimum"), ir.substitute(value, at), step, where)
        place = Defined.of(self.name(f"{func.name}_place"), func.axes, first)
        return Expr(place[func.axes]) == Expr(IndexValue(flatten(list(map(index, reduction.axes)), extents)))

    def _through_recurrence(self, func: Defined, axes: tuple[Var, ...], total: Expr, name: str) -> None:
        """Hands a recurrence's adjoint on. Its adjoint is a recurrence too, which runs the other way."""
        assert func.recurrence
        (carried,), along, sign = func.recurrence.carried, func.recurrence.axis, 2 * func.recurrence.backward - 1
        assert isinstance(carried.start, Const)
        border = Border(tuple("constant" if axis is along else None for axis in func.axes), carried.start)

        def earlier(node: ir.Expr) -> ir.Expr:
            if not (isinstance(node, Access) and node.buffer is carried.state):
                return node
            place = (index(axis) + node.indices[0] * sign * (axis is along) for axis in func.axes)
            return Access(func, tuple(place), border)

        body, lifted = self._lifted(ir.rewrite(func.body, earlier), func, func.axes)
        later, stored = _Later(name, types.widened(func.dtype), func.shape), func[func.axes]
        for read, own in chain(body, Adjoint(Expr(later[func.axes])), {func}, stored):
            assert isinstance(read, Access)
            total += gathered(Push(func.axes, read.indices, None, own), axes)
        total_node, _ = self._lifted(types.convert(total._node, later.dtype), replace(func, name=name), axes)
        recurrence = find_recurrence(later, axes, total_node)
        made = replace(
            Defined.of(name, axes, recurrence.carried[0].value if recurrence else total_node), recurrence=recurrence
        )
        for read, own in chain(body, Adjoint(Expr(made[func.axes])), self.active - {func}, stored):
            self._push(read, func.axes, own)
        for inner in reversed(lifted):
            self._visit(inner, inner.dtype)


class _Later(Buffer):
    """Stands for a recurrence's adjoint while that is defined."""


def _margins(push: Push, modes: Modes, tensor: Buffer) -> list[tuple[float, float]]:
    """How far the place may lie before and after each axis that a border folds."""
    return [
        (0, 0) if not mode else (math.inf,) * 2 if at.has_data else (max(-lowest(at), 0), max(highest(at - n + 1), 0))
        for mode, at, n in zip(modes, push.place, tensor.shape)
    ]


def copy_of(func: Defined) -> Buffer | None:
    """The array whose very values the Func has, if there is one."""
    value = func.body
    while isinstance(value, Op) and value.name == "cast" and value.dtype in (func.dtype, types.widened(func.dtype)):
        (value,) = value.operands
    same = isinstance(value, Access) and value.indices == tuple(map(index, func.axes)) and value.dtype == func.dtype
    return value.buffer if isinstance(value, Access) and same and value.buffer.shape == func.shape else None


def _narrow_type(func: Buffer) -> DType | None:
    """The 16-bit type of the factors, if the Func is float32 and holds or reads a sum of their products."""
    if not isinstance(func, Defined) or func.dtype != types.FLOAT32:
        return None
    behind = (each.body for each in func.tensors if isinstance(each, Defined))
    sums = (node for node in (*ir.nodes(func.body), *behind) if isinstance(node, Reduce) and node.op == "add")
    terms = (ir.unguarded(node.term) for node in sums)
    pairs = (
        {read.buffer for read in reads(term)} for term in terms if isinstance(term, Op) and term.name == "multiply"
    )
    kinds = ({tensor.dtype for tensor in pair} for pair in pairs if len(pair) == 2)
    return next((kind for kind, *others in kinds if kind.itemsize == 2 and not others), None)


def _is_copy(value: ir.Expr, axes: Sequence[Var]) -> bool:
    """Whether it is a number, or at most a cast of an array's own element, and so not worth a name."""
    while isinstance(value, Op) and value.name == "cast":
        (value,) = value.operands
    return isinstance(value, Const) or (isinstance(value, Access) and value.indices == tuple(map(index, axes)))
