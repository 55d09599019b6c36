"""Writes loops as statements, with each test as far out as it can stand."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ...ir.bounds import Predicates
from ...ir.stmt import Body, For, guarded
from .loops import Loop


def loop_nest(
    loops: Sequence[Loop],
    tests: Predicates,
    innermost: Callable[[Predicates], Body],
    later: Sequence[Loop] = (),
    heads: Mapping[Any, Body] | None = None,
    before: Mapping[Any, Body] | None = None,
) -> Body:
    """`innermost` adds the `later` loops. A counter's `heads` start its loop's body, and `before` precede the loop."""
    if not loops:
        return innermost(tests)
    var, waiting = loops[0].var, tuple(t for t in tests if any(loop.var in t.symbols for loop in (*loops, *later)))
    body = (heads or {}).get(var, ()) + loop_nest(loops[1:], waiting, innermost, later, heads, before)
    own = *(before or {}).get(var, ()), For(var, body, loops[0].unroll)
    return guarded(tuple(test for test in tests if test not in waiting), own)
