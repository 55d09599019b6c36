"""`torch.compile(model, backend="schedconv")`. PyTorch finds `compile_graph` through the package's entry point."""

import difflib
import functools
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch._decomp import core_aten_decompositions, get_decompositions
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition

from ....errors import AlgorithmError, listing
from .operators import DECOMPOSED, OPERATORS
from .partition import Role, partitioned
from .reading import input_names, name_inputs
from .settings import Settings

_OLDEST = "2.6"  # before it, a graph does not say which inputs are weights, nor which module made a node


def compile_graph(
    module: Any, examples: Sequence[Any], *, options: Mapping[str, Any] | None = None, mode: str | None = None
) -> Any:
    """The `options` are "strict", "freeze" and "schedules". Every `mode` means the same."""
    if torch.__version__ < _OLDEST:
        raise AlgorithmError(f"the backend needs PyTorch {_OLDEST} or later, and this is {torch.__version__}")
    settings, visible, names = Settings.of(options or {}), [], dict[str, str]()

    def cut(joint: Any, inputs: Any, **details: Any) -> Any:
        visible.append(details["num_fwd_outputs"])
        return min_cut_rematerialization_partition(joint, inputs, **details)

    def compiler(kind: str) -> Callable[[Any, Any], Any]:
        def compiled(graph: Any, examples: Any) -> Any:
            facts = getattr(torch._guards.TracingContext.try_get(), "fw_metadata", None)
            static = getattr(facts, "static_input_indices", None) or ()
            role = Role(kind, visible[0] if kind == "forward" else None, () if kind == "backward" else static)
            if kind != "backward":
                names.update(input_names(module.graph, graph.graph))
            name_inputs(graph.graph, names)
            run, lacking, funcs = partitioned(graph, role, settings)
            if lacking:
                message = f"these operators of the {kind} graph stay with PyTorch: {listing(lacking)}"
                if settings.strict:
                    raise AlgorithmError(f"{message}. Without strict they would run there")
                warnings.warn(f"schedconv: {message}", stacklevel=1)
            if kind != "backward":
                _check_layers(settings, funcs)
            return run

        return compiled

    return aot_autograd(
        fw_compiler=compiler("forward"),
        bw_compiler=compiler("backward"),
        inference_compiler=compiler("inference"),
        partition_fn=cut,
        decompositions=_decompositions(),
        keep_inference_input_mutations=True,
    )(module, examples)


def _check_layers(settings: Settings, funcs: Collection[str]) -> None:
    """It only warns, since a model may be several graphs. The names of the way back are not yet known."""
    for layer in settings.schedules:
        if layer not in funcs and not layer.startswith("d_"):
            like = listing(difflib.get_close_matches(layer, funcs, 5, 0))
            warnings.warn(f"schedconv: this graph has no Func named {layer!r}; the nearest are {like}", stacklevel=1)


@functools.cache
def _decompositions() -> dict[Any, Any]:
    """PyTorch's own, of the operators that the table lacks."""
    more = get_decompositions([getattr(torch.ops.aten, name) for name in DECOMPOSED if hasattr(torch.ops.aten, name)])
    rules = {**core_aten_decompositions(), **more}
    # This rule is for export. It gives the weights where the backward operator reads their logsumexp.
    whole = {*OPERATORS, "_scaled_dot_product_flash_attention_for_cpu"}
    return {target: rule for target, rule in rules.items() if target.overloadpacket.__name__ not in whole}
