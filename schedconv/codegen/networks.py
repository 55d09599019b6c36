"""Prints a network of minima and maxima as the body of a function from `in` to `out`."""

import itertools
import textwrap
import zlib
from collections.abc import Mapping

from ..ir.networks import Network
from .lines import WIDTH


def network_body(network: Network, ctype: str, functions: Mapping[str, str]) -> str:
    def name(value: int) -> str:
        return f"in[{value}]" if value < network.inputs else f"v{value - network.inputs}"

    steps = [f"v{n} = {functions[op]}({name(a)}, {name(b)})" for n, (op, a, b) in enumerate(network.steps)]
    rows = [f"const {ctype} {', '.join(steps[n : n + 2])};" for n in range(0, len(steps), 2)]
    results = " ".join(f"out[{n}]={name(value)};" for n, value in enumerate(network.outputs))
    return "\n".join(
        f"  {row}" for row in rows + [line.replace("=", " = ") for line in textwrap.wrap(results, WIDTH - 30)]
    )


def network_loop(network: Network, ctype: str, functions: Mapping[str, str]) -> str:
    """The same as a loop over a table, which is as short to compile whatever the number of steps."""
    pairs: dict[tuple[int, int], dict[str, int]] = {}
    for value, (op, left, right) in enumerate(network.steps, network.inputs):
        pairs.setdefault((left, right), {})[op] = value
    last = {value: pair for pair in pairs for value in pair} | dict.fromkeys(network.outputs)
    slots, unused = {n: n for n in range(network.inputs)}, network.inputs  # which takes what nothing needs
    free, rows = list[int](), []
    fresh = itertools.count(unused + 1)
    for pair, made in pairs.items():
        free += [slots[value] for value in pair if last[value] == pair]
        slots |= {value: free.pop() if free else next(fresh) for value in made.values()}
        places = *(slots[value] for value in pair), *(slots.get(made.get(op, -1), unused) for op in functions)
        rows.append(f"{{{','.join(map(str, places))}}},")
    first, second = functions.values()
    lines = [
        "static const unsigned short pairs[][4] = {",
        *(f"  {line}" for line in textwrap.wrap(" ".join(rows), WIDTH - 4)),
        "};",
        f"{ctype} v[{next(fresh)}];",
        f"for (idx i = 0; i < {network.inputs}; ++i) v[i] = in[i];",
        f"for (idx i = 0; i < {len(rows)}; ++i) {{",
        f"  const {ctype} a = v[pairs[i][0]], b = v[pairs[i][1]];",
        f"  v[pairs[i][2]] = {first}(a, b), v[pairs[i][3]] = {second}(a, b);",
        "}",
        *(f"out[{n}] = v[{slots[value]}];" for n, value in enumerate(network.outputs)),
    ]
    return "\n".join(f"  {line}" for line in lines)


def network_name(network: Network, kind: str) -> str:
    """One that no other network has, even in a file of several programs."""
    mark = zlib.crc32(repr(network).encode())
    return f"select_{len(network.outputs)}_of_{network.inputs}_{mark:08x}_{kind}"
