"""Names an algorithm, or any of its parts, by its structure: the same in every process."""

import dataclasses
import hashlib
import json
from typing import Any

import numpy as np

from ...ir import expr as ir
from ...ir.index import Fold, Index, operands
from .pipeline import Pipeline


def fingerprint(pipeline: Pipeline, for_records: bool = False) -> str:
    """A hash of the structure, with the names, since schedules use them.

    Lowered programs are cached by it, so it holds all that lowering may read. That `for_records` must never change.
    It leaves out what changes no choice of schedule: constants' values, the modes of a gradient's folds, and what only
    guards against wrapping and stray NaNs.
    """
    numbers: dict[ir.Expr, int] = {}
    parts: list[Any] = [[output.name for output in pipeline.outputs]]
    parts += ([b.name, b.dtype.name, list(map(_index, b.shape))] for b in pipeline.inputs)
    if not for_records:
        parts += (hashlib.sha256(b.bits).hexdigest() for b in pipeline.inputs if isinstance(b, ir.Known))
    for func in pipeline.funcs:
        for node in ir.nodes(body := (for_records and func.narrow) or func.body):
            if for_records and ir.unguarded(node) is not node:
                numbers[node] = numbers[ir.unguarded(node)]
                continue
            # Equal parts get one number, whether or not the user's Python shared them.
            dtype = "int32" if for_records and isinstance(node, ir.IndexValue) else node.dtype.name
            part: list[Any] = [dtype, _own(node), [numbers[child] for child in ir.children(node)]]
            if not for_records:
                part += (atom.mode for at in ir.own_indices(node) for atom in at.atoms() if isinstance(atom, Fold))
            numbers[node] = _digest([part, list(map(_index, ir.own_indices(node)))])
        parts.append([func.name, [[axis.name, _index(axis.extent)] for axis in func.axes], numbers[body]])
        if recurrence := func.recurrence:
            parts.append([recurrence.axis.name, recurrence.backward, _own(recurrence.carried[0].start)])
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
            place = [_index(node.place)] if node.place else []
            return [node.op, [[axis.name, _index(axis.extent)] for axis in node.axes], *place]
        case ir.Lookup():
            return [[var.name, _index(var.extent)] for var in node.vars]
        case ir.Branch():
            return [test.relation for test in node.tests]
    return None


def _index(value: Index) -> list[Any]:
    terms = [
        [type(atom).__name__, getattr(atom, "name", ""), list(map(_index, operands(atom))), factor]
        for atom, factor in value.terms.items()
    ]
    return [sorted(terms), value.const]


def digest(*values: object) -> str:
    """The same in any process for values of the same structure, whichever of their parts are shared."""
    known: dict[int, tuple[object, str]] = {}  # holds each value, so that its id is not used again

    def visit(value: Any) -> str:
        if id(value) not in known:
            if isinstance(value, np.ndarray):
                text = f"{value.dtype} {value.shape} {hashlib.sha256(value.tobytes()).hexdigest()}"
            elif dataclasses.is_dataclass(value):
                text = " ".join(visit(getattr(value, f.name)) for f in dataclasses.fields(value) if f.compare)
            elif isinstance(value, Index):
                text = f"{visit(value.terms)} {value.const}"
            elif isinstance(value, tuple | list | dict):
                text = " ".join(map(visit, value.items() if isinstance(value, dict) else value))
            else:
                text = repr(value)
            known[id(value)] = value, hashlib.sha256(f"{type(value).__name__} {text}".encode()).hexdigest()
        return known[id(value)][1]

    return visit(values)
