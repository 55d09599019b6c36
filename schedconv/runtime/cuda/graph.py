"""Launches a long chain of kernels as one CUDA graph.

It is built node by node, and not captured, so that a call with other arrays only rewrites the nodes that use them.
"""

import threading
import weakref
from collections import deque
from collections.abc import Iterable, Sequence
from itertools import compress
from operator import ne
from typing import Any

from cuda.bindings import driver

from .step import CONTEXT, Step, Values, call_driver, with_shape

MOST_GRAPHS = 8  # of one chain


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
    """One executable graph, and the values that its nodes hold."""

    def __init__(self, steps: Sequence[Step], parameters: Sequence[Any], values: Values) -> None:
        self._steps, self._parameters, self.values = steps, parameters, values
        # Nodes are known by their handles in the graph, so that must last as long as its executable.
        graph = call_driver("cuGraphCreate", 0)
        weakref.finalize(self, driver.cuGraphDestroy, graph).atexit = False
        self._nodes: list[Any] = []
        for n, step in enumerate(steps):
            behind = [] if step.starts_early else self._nodes[-1:]
            self._nodes.append(self._write(n, "cuGraphAddKernelNode", graph, behind, len(behind)))
            if n and step.starts_early:
                _add_early_edge(graph, *self._nodes[-2:])
        self.executable = call_driver("cuGraphInstantiate", graph, 0)
        # The driver lets launches that are under way finish.
        weakref.finalize(self, driver.cuGraphExecDestroy, self.executable).atexit = False

    def rewrite(self, stale: Iterable[int], values: Values) -> None:
        """Gives some nodes new values, which leaves alone the launches that are queued already."""
        self.values = values
        for n in stale:
            self._write(n, "cuGraphExecKernelNodeSetParams", self.executable, self._nodes[n])

    def _write(self, n: int, call: str, *arguments: Any) -> Any:
        step = self._steps[n]
        with step.lock:
            step.pack(self.values)
            return call_driver(call, *arguments, self._parameters[n])


class Graphs:
    """The graphs of one chain, by the values of their calls.

    New values rewrite a spare graph. Those that come back, as a loop's do, get a graph of their own.
    """

    def __init__(self, steps: Sequence[Step], functions: Sequence[int], slots: int) -> None:
        self._steps, self._lock = steps, threading.Lock()
        self._parameters = list(map(_node_parameters, steps, functions))
        self._users: list[list[int]] = [[] for _ in range(slots)]
        for n, step in enumerate(steps):
            for slot in step.slots:
                self._users[slot].append(n)
        self._graphs: dict[Values, Graph] = {}
        self._spare: Values = ()  # its key
        self._lost: deque[Values] = deque(maxlen=MOST_GRAPHS)  # the last keys whose graphs were taken

    def launch(self, key: Values, bound: Values, stream: int) -> None:
        """Launches the chain with the values `key + bound`. The key's last one stands for all of `bound`."""
        vars(CONTEXT)  # gives a new thread its context
        with self._lock:
            graph = self._graphs.get(key) or self._graph_for(key, key + bound)
            call_driver("cuGraphLaunch", graph.executable, stream)

    def _graph_for(self, key: Values, values: Values) -> Graph:
        if key not in self._lost:
            old, self._spare = self._spare, key
        elif len(self._graphs) < MOST_GRAPHS:
            old = ()
        else:
            old = next(other for other in self._graphs if other != self._spare)
        # It is out of the table meanwhile, so a rewrite that fails halfway leaves no wrong graph there.
        if graph := self._graphs.pop(old, None):
            self._lost.append(old)
            changed = map(ne, key if key[-1] == old[-1] else values, graph.values)
            graph.rewrite(set().union(*compress(self._users, changed)), values)
        else:
            graph = Graph(self._steps, self._parameters, values)
        self._graphs[key] = graph
        return graph
