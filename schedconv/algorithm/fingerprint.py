"""Names an algorithm by its structure, the same in every process."""

import hashlib
import json
from typing import Any

from ..ir import expr as ir
from ..ir.index import Index, operands
from .pipeline import Pipeline


def fingerprint(pipeline: Pipeline) -> str:
    """Of the structure, with the names, since schedules use them. Stored records depend on its never changing."""
    numbers: dict[ir.Expr, int] = {}
    parts: list[Any] = [[output.name for output in pipeline.outputs]]
    parts += ([b.name, b.dtype.name, list(map(_index, b.shape))] for b in pipeline.inputs)
    for func in pipeline.funcs:
        for node in ir.nodes(func.body):
            # Equal parts get one number, whether or not the user's Python shared them.
            part = [node.dtype.name, _own(node), [numbers[child] for child in ir.children(node)]]
            numbers[node] = _digest([part, list(map(_index, ir.own_indices(node)))])
        parts.append([func.name, [[axis.name, _index(axis.extent)] for axis in func.axes], numbers[func.body]])
    return f"{_digest(parts):024x}"


def _digest(value: object) -> int:
    return int.from_bytes(hashlib.sha256(json.dumps(value).encode()).digest()[:12])


def _own(node: ir.Expr) -> object:
    match node:
        case ir.Const():
            return node.bits.hex()
        case ir.Access():
            return [node.buffer.name, node.border and [node.border.modes, node.border.fill.bits.hex()]]
        case ir.Op():
            return node.name
        case ir.Reduce():
            return [node.op, [[axis.name, _index(axis.extent)] for axis in node.axes]]
    return None


def _index(value: Index) -> list[Any]:
    terms = [
        [type(atom).__name__, getattr(atom, "name", ""), list(map(_index, operands(atom))), factor]
        for atom, factor in value.terms.items()
    ]
    return [sorted(terms), value.const]
