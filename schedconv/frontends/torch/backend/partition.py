"""Cuts an FX graph into segments that become kernels, and the nodes between them that stay with PyTorch."""

import inspect
import math
import operator
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch

from ....errors import Error
from ...graph.model import NodeError
from ...graph.shapes import Order
from .layout import is_traced_dense, restored, traced_order, traced_value
from .operators import OPERATORS
from .reading import SYMBOLIC, dtype_of, example, is_number, leaves, symbols_of
from .segment import Output, Segment
from .settings import Settings

_aten = torch.ops.aten
# Random numbers stay PyTorch's, so that a seed gives those of an eager run.
_RANDOM = torch.Tag.nondeterministic_seeded
_HOUSEKEEPING = "empty", "empty_strided", "empty_permuted", "copy_", "_local_scalar_dense"
_FREED = 1 / 12  # of what was saved, at the first cut of a backward graph. Each later cut frees twice as much
_WORTH_FREEING = 1 << 26  # bytes


class Role(NamedTuple):
    kind: str  # "inference", "forward" or "backward"
    visible: int | None  # how many outputs the program sees. The others are saved for the way back
    static: Collection[int]  # the inputs that are parameters or buffers


def partitioned(module: Any, role: Role, settings: Settings) -> tuple[Callable[..., Any], list[str], set[str]]:
    """The graph as a function of one list, which it empties; the operators that we lack; and its Funcs' names."""
    graph, refused = module.graph, dict[Any, str]()
    _repeat_constants(graph)
    edges = _aliases(graph, role) | _numbers(graph)
    while True:
        reasons = {node: refused.get(node) or _why_not(node) for node in graph.nodes if node not in edges}
        ours = {node for node, reason in reasons.items() if reason is None}
        strided = (node for node in graph.nodes if node not in ours and _reads_storage(node))
        ours -= {view for node in strided for view in _chain(node.args[0])[:-1]}
        ours |= {node for node in graph.nodes if node.target is operator.getitem and node.args[0] in ours}
        steps = _steps(graph, ours, role)
        try:
            segments = {id(step): _segment(step, graph, ours, role, settings) for step in steps if type(step) is list}
            break
        except NodeError as error:
            refused[error.node.get("origin")] = error.cause
    lacking = Counter((str(node.target), why) for node, why in reasons.items() if why)
    lines = [f"{name} ({count} node{'s' * (count > 1)}: {why})" for (name, why), count in lacking.items()]
    funcs = {name for segment in segments.values() for name in segment.funcs}
    return _assembled(module, steps, segments, role), [line.replace(": -)", ")") for line in lines], funcs


def _repeat_constants(graph: Any) -> None:
    """Gives each reader of a filled tensor its own, so that none is stored to pass from one segment to the next."""
    for node in [node for node in graph.nodes if node.target in (_aten.full.default, _aten.scalar_tensor.default)]:
        for user in [user for user in node.users if _why_not(user) is None]:
            with graph.inserting_before(user):
                user.replace_input_with(node, graph.node_copy(node))
        if not node.users:
            graph.erase_node(node)


def _why_not(node: Any) -> str | None:
    """None for a node of ours, nothing for one that is no loss, and "-" for an operator that we lack."""
    if node.op != "call_function" or node.target is operator.getitem:
        return ""
    if not (tensors := [each for each in leaves(example(node)) if isinstance(each, torch.Tensor)]):
        return ""
    name = node.target.overloadpacket.__name__ if isinstance(node.target, torch._ops.OpOverload) else ""
    if name in _HOUSEKEEPING or (name and _RANDOM in node.target.tags and name.count("attention") == 0):
        return ""
    if name not in OPERATORS or node.target.namespace not in ("aten", "prims"):
        return "-"
    given = [example(each) for each in node.all_input_nodes]
    tensors += [each for each in given if not isinstance(each, (*SYMBOLIC, int, float))]
    if not all(isinstance(each, torch.Tensor) and each.layout == torch.strided for each in tensors):
        return "an argument is no dense tensor"
    devices = {tensors[0].device, *(each.device for each in tensors if not is_number(each))}
    if len(devices) > 1 or tensors[0].device.type not in ("cpu", "cuda"):
        return "its tensors are not on one CPU or GPU"
    if any(not symbol.name.startswith("s") for each in (*tensors, *given) for symbol in symbols_of(each)):
        return "a size or a number depends on data"
    try:
        [dtype_of(each.dtype) for each in tensors]
        inspect.signature(OPERATORS[name]).bind(None, *node.args, **node.kwargs)
    except (Error, TypeError):
        return "with these types or options"
    return None


def _numbers(graph: Any) -> set[Any]:
    """The nodes of a GPU's graph that work on numbers alone, which the host does sooner than any kernel."""
    tensors = {node: example(node) for node in graph.nodes if isinstance(example(node), torch.Tensor)}
    on_gpu = any(each.is_cuda for each in tensors.values())
    return {node for node, each in tensors.items() if on_gpu and is_number(each)}


def _is_view(node: Any) -> bool:
    return _is_view(node.args[0]) if node.target is operator.getitem else getattr(node.target, "is_view", False)


def _chain(node: Any) -> list[Any]:
    """A node, the views that it comes by, and last their base."""
    chain = [node]
    while _is_view(chain[-1]):
        chain.append(chain[-1].args[0])
    return chain


def _reads_storage(node: Any) -> bool:
    """Whether it addresses its argument's base, as `unfold` and `diagonal` do. A kernel's copy of a view has none."""
    return isinstance(node.target, torch._ops.OpOverload) and node.target.__name__.startswith("as_strided")


def _aliases(graph: Any, role: Role) -> set[Any]:
    """The views that must share memory as they do in PyTorch: outputs that are of an input, or of one base."""
    chains = [_chain(each) for each in dict.fromkeys(_outputs(graph)) if isinstance(each, torch.fx.Node)]
    seen = _outputs(graph)[: role.visible]
    bases = Counter(chain[-1] for chain in chains if chain[0] in seen)
    shared = (chain for chain in chains if chain[-1].op == "placeholder" or (chain[0] in seen and bases[chain[-1]] > 1))
    return {node for chain in shared for node in chain[:-1]}


def _outputs(graph: Any) -> list[Any]:
    return leaves(next(iter(reversed(graph.nodes))).args[0])


def _steps(graph: Any, ours: Collection[Any], role: Role) -> list[Any]:
    """Nodes of PyTorch's, and lists of ours. One of PyTorch's goes ahead of a list, unless it needs that or writes."""
    steps: list[Any] = []
    pending: dict[Any, None] = {}
    later: list[Any] = []  # views of what is pending, which can wait for it
    cuts = _cuts(graph) if role.kind == "backward" else set()

    def flush() -> None:
        steps.extend([list(pending)] * bool(pending) + later)
        pending.clear()
        later.clear()

    for node in graph.nodes:
        if any(each in later for each in node.all_input_nodes) and (node in ours or not _is_view(node)):
            flush()
        if node in ours:
            if pending and (node in cuts or _device(node) != _device(next(iter(pending)))):
                flush()
            pending[node] = None
            continue
        waits = any(each in pending or each in later for each in node.all_input_nodes)
        if waits and _is_view(node):
            later.append(node)
            continue
        if waits or node.op == "output" or getattr(getattr(node.target, "_schema", None), "is_mutable", False):
            flush()
        steps.append(node)
    return steps


def _device(node: Any) -> Any:
    node = node.args[0] if node.target is operator.getitem else node
    return next(each.device for each in leaves(example(node)) if each is not None)


def _cuts(graph: Any) -> set[Any]:
    """A segment holds all its inputs to its end. So the way back is cut, to let go of what it has finished with."""
    saved = [node for node in graph.nodes if node.op == "placeholder" and isinstance(example(node), torch.Tensor)]
    sizes = {node: math.prod(map(traced_value, example(node).shape)) * example(node).element_size() for node in saved}
    readers, cuts = {node: len(node.users) for node in saved}, set()
    freed, goal = 0, max(sum(sizes.values()) * _FREED, _WORTH_FREEING)
    for node in graph.nodes:
        if freed >= goal and node.target is _aten.convolution_backward.default:  # whose inputs are stored anyway
            cuts.add(node)
            freed, goal = 0, 2 * goal
        for each in readers.keys() & {*node.all_input_nodes}:
            readers[each] -= 1
            freed += 0 if readers[each] else sizes[each]
    return cuts


def _segment(nodes: Sequence[Any], graph: Any, ours: Collection[Any], role: Role, settings: Settings) -> Segment:
    inside, seen = set(nodes), set(_outputs(graph)[: role.visible])
    read = dict.fromkeys(each for node in nodes for each in node.all_input_nodes if each not in inside)
    tensors = [each for each in read if isinstance(example(each), torch.Tensor)]
    outputs = []
    for node in (node for node in nodes if not inside >= node.users.keys() and example(node) is not None):
        exact = node in seen or any(user not in ours and user.op != "output" for user in node.users)
        outputs.append(Output(node, traced_order(example(node)) if exact else None))
    places = [node for node in graph.nodes if node.op == "placeholder"]
    written = {node.args[0] for node in graph.nodes if node.target is _aten.copy_.default}
    static = {places[n] for n in role.static if n < len(places)} - written
    frozen = static if settings.freeze and role.kind == "inference" else set()
    symbols = {symbol for node in (*nodes, *read) for symbol in symbols_of(example(node))}
    return Segment(nodes, tensors, _sources(graph, symbols), outputs, static, frozen, role.kind == "backward", settings)


def _sources(graph: Any, symbols: Collection[Any]) -> dict[str, tuple[Any, int | None]]:
    """For each open size, the first node that has it: as a number, or as the length of some axis."""
    found: dict[str, tuple[Any, int | None]] = {}
    for node in graph.nodes if symbols else ():
        value = example(node)
        for axis, length in enumerate(value.shape) if isinstance(value, torch.Tensor) else [(None, value)]:
            if isinstance(length, torch.SymInt) and length.node.expr in symbols:
                found.setdefault(length.node.expr.name, (node, axis))
    return found


def _assembled(module: Any, steps: Sequence[Any], segments: dict[int, Segment], role: Role) -> Callable[..., Any]:
    graph, made = torch.fx.Graph(), dict[Any, Any]()
    copies: dict[Any, list[Any]] = defaultdict(list)
    held = graph.placeholder("arguments")
    for n, node in enumerate(step for step in steps if type(step) is not list and step.op == "placeholder"):
        made[node] = graph.call_function(operator.getitem, (held, n))
    graph.call_method("clear", (held,))
    exact: dict[Any, Any] = {}

    def as_traced(node: Any) -> Any:
        """What was saved lies as suited its kernel, and PyTorch's own operators may count on their strides."""
        value = example(node)
        if role.kind != "backward" or node.op != "placeholder" or not is_traced_dense(value):
            return made[node]
        order: Order = traced_order(value)
        return exact.get(node) or exact.setdefault(
            node, graph.call_function(restored, (made[node], order, value.dtype))
        )

    for step in steps:
        if type(step) is list:
            segment = segments[id(step)]
            sizes = [
                made[node] if d is None else graph.call_method("size", (made[node], d))
                for node, d in segment.sources.values()
            ]
            results = graph.call_function(segment.run, ([made[node] for node in segment.inputs], tuple(sizes)))
            made |= {
                out.node: graph.call_function(operator.getitem, (results, n)) for n, out in enumerate(segment.outputs)
            }
        elif step.target is _aten.copy_.default and not step.users and step.args[0].op == "placeholder":
            copies[example(step).device, example(step).dtype].append([made[each] for each in step.args[:2]])
        elif step.op != "placeholder":
            for pairs in copies.values() if step.op == "output" else ():  # in a few launches, not one for each
                graph.call_function(_aten._foreach_copy_.default, tuple(map(list, zip(*pairs))))
            made[step] = graph.node_copy(step, as_traced)
    forward = torch.fx.GraphModule(module, graph).forward

    def run(arguments: list[Any]) -> Any:
        return forward(arguments)

    run._boxed_call = True  # type: ignore[attr-defined]
    return run
