"""Launches a long chain of kernels as one CUDA graph.

It is built node by node, and not captured, so that a call with other arrays only rewrites the nodes that use them.
"""

import threading
import weakref
from collections.abc import Sequence
from typing import Any

from cuda.bindings import driver

from .step import Step, Values, call_driver, with_shape


def _node_parameters(step: Step, function: int) -> Any:
    node = with_shape(driver.CUDA_KERNEL_NODE_PARAMS(), step.shape)
    node.func, node.kernelParams = function, step.table_address
    return node


def _add_early_edge(graph: Any, before: Any, after: Any) -> None:
    edge = driver.CUgraphEdgeData()
    edge.type = driver.CUgraphDependencyType.CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC.value
    edge.from_port = driver.CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC
    # CUDA 13 gave the plain name to the call that takes an edge's data.
    name = "cuGraphAddDependencies" + "_v2" * hasattr(driver, "cuGraphAddDependencies_v2")
    call_driver(name, graph, [before], [after], [edge], 1)


class Graph:
    def __init__(self, steps: Sequence[Step], functions: Sequence[int], values: Values) -> None:
        self._steps, self._lock = steps, threading.Lock()
        self._parameters = list(map(_node_parameters, steps, functions))
        self._users: dict[str, list[int]] = {}
        for n, step in enumerate(steps):
            for name in step.names:
                self._users.setdefault(name, []).append(n)
        self._marks = self._mark(values)
        # Nodes are known by their handles in the graph, so that must last as long as its executable.
        graph = call_driver("cuGraphCreate", 0)
        weakref.finalize(self, driver.cuGraphDestroy, graph).atexit = False
        self._nodes: list[Any] = []
        for n, step in enumerate(steps):
            behind = [] if step.starts_early else self._nodes[-1:]
            self._nodes.append(self._write(n, values, "cuGraphAddKernelNode", graph, behind, len(behind)))
            if n and step.starts_early:
                _add_early_edge(graph, *self._nodes[-2:])
        self._executable = call_driver("cuGraphInstantiate", graph, 0)
        # The driver lets launches that are under way finish.
        weakref.finalize(self, driver.cuGraphExecDestroy, self._executable).atexit = False

    def launch(self, values: Values, stream: int) -> None:
        """Launches the graph. Rewriting a node leaves alone the launches that are queued already."""
        marks = self._mark(values)
        with self._lock:
            if marks != self._marks:
                changed = zip(self._users.values(), marks, self._marks)
                stale = {n for users, new, old in changed if new != old for n in users}
                self._marks = [None] * len(marks)  # should a rewrite fail halfway
                for n in stale:
                    self._write(n, values, "cuGraphExecKernelNodeSetParams", self._executable, self._nodes[n])
                self._marks = marks
            call_driver("cuGraphLaunch", self._executable, stream)

    def _mark(self, values: Values) -> list[int | bytes | None]:
        """All that the parameters depend on: where each array lies, or what it holds if it is passed by value."""
        arrays = map(values.__getitem__, self._users)
        return [array.pointer if hasattr(array, "pointer") else array.tobytes() for array in arrays]

    def _write(self, n: int, values: Values, call: str, *arguments: Any) -> Any:
        with self._steps[n].packed(values):
            return call_driver(call, *arguments, self._parameters[n])
