"""Gives a parsed text its meaning. It can call only the functions that it is handed, and a schedule's directives."""

from __future__ import annotations

import difflib
import inspect
import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

from ...errors import Error, ScheduleError, listing
from ..algorithm.tensors import Func, Tensor
from ..algorithm.values import Axis, Expr
from .literals import calculate, describe, number, string
from .source import FORMAT, MOST_NESTING, After, Place, SourceText

S = TypeVar("S")

# A value's weight is the operations in it as written out, with each variable replaced by what it stands for.
MOST_WEIGHT = 20_000
MOST_TOTAL_WEIGHT = 200_000
MOST_FUNCS = 500
MOST_DIRECTIVES = 5000
MOST_ELEMENTS = 1000  # of a tuple, with those of the tuples in it
_CONSTANTS = {"None": None, "True": True, "False": False, "inf": math.inf, "nan": math.nan, "pi": math.pi}
_FIELDS = {Axis: ("extent",), Func: ("axes",), Tensor: ("shape", "name"), Expr: ("dtype",)}
_BLANK = r"(?:\s|#[^\n]*)*+"
_DOCSTRING = r"(?P<docstring>(?>\"{3}.*?\"{3}|'{3}.*?'{3}))?"
_FORMAT_LINE = re.compile(_BLANK + _DOCSTRING + _BLANK + r"format[^\S\n]*=[^\S\n]*(?P<version>[^\n#]*)", re.S)
_IMPORTS = {"schedconv": "sc", "schedconv.library": "library", "math": "math"}


class Reader(Generic[S]):
    """Runs the statements of a text.

    `modules` holds the functions of `sc` and of `library`, whose names also work with no prefix.
    """

    def __init__(self, source: SourceText, modules: Mapping[str, dict[str, Any]], schedule_type: type[S]) -> None:
        self._source, self._schedule_type = source, schedule_type
        self._directives = [name for name in vars(schedule_type) if not name.startswith("_") and name != "parse"]
        self._modules = {**modules, "math": {name: _CONSTANTS[name] for name in ("inf", "nan", "pi")}}
        self._built_in = {name: value for module in modules.values() for name, value in module.items()}
        self._built_in |= {**_CONSTANTS, **self._modules, "abs": abs}
        self.variables: dict[str, Any] = {}
        self.places: dict[str, Place] = {}  # where each was last set
        self.funcs: list[tuple[Func, Place]] = []  # all that were made, and where
        self._weights: dict[str, int] = {}
        self._weight = self._total = self._depth = 0

    def one(self) -> S:
        """The one schedule that the text consists of."""
        statements = self._statements()
        if len(statements) != 1 or statements[0].data != "alone":
            place = _start(statements[-1]) if statements else After("")
            raise self._source.error(place, "expected one schedule, such as Schedule().tile(x=32); sc.load reads more")
        if not isinstance(value := self._value(statements[0].children[0]), self._schedule_type):
            raise self._source.error(_start(statements[0]), f"expected a schedule, and this is {describe(value)}")
        return value

    def run(self) -> None:
        for statement in self._statements():
            self._weight = 0
            if statement.data == "assign":
                target, sign, value = statement.children
                self._assign(target, self._value(value), sign)
            elif statement.data != "alone":
                self._import(statement.children, statement.data == "import_names")
            elif getattr(statement.children[0], "type", None) != "STRING":  # a docstring
                raise self._source.error(_start(statement), "expected an assignment, as in name = ...")
            self._total += self._weight
            if self._total > MOST_TOTAL_WEIGHT:
                message = f"the text comes to more than {MOST_TOTAL_WEIGHT:,} operations, which is the limit"
                raise self._source.error(_start(statement), message)

    def _statements(self) -> list[Any]:
        """The statements after the format's, which is checked first, since a later grammar may differ."""
        from .syntax import parse

        stated = _FORMAT_LINE.match(self._source.text)
        if stated and (version := stated["version"].strip()) not in map(str, range(1, FORMAT + 1)):
            place = After(stated.string[: stated.start("version")])
            newer = ", so it needs a newer schedconv" * (version.isdigit() and not version.startswith("0"))
            raise self._source.error(place, f"expected format {FORMAT}, and this is format {version!r}{newer}")
        return parse(self._source)[1 + bool(stated["docstring"]) if stated else 0 :]

    @contextmanager
    def _at(self, place: Place) -> Iterator[None]:
        """Points an error of the language at this place in the text."""
        try:
            yield
        except Error as error:
            message = re.sub(rf"^{re.escape(__file__)}:\d+: | at 0x[0-9a-f]+(?=>)", "", str(error))
            raise self._source.error(place, message, ScheduleError if type(error) is ScheduleError else None) from None
        except RecursionError:
            raise self._source.error(place, "this nests too deeply; give a part of it a Func of its own") from None

    def _import(self, parts: list[Any], names: bool) -> None:
        """Binds the names of an import, though nothing is imported. It is allowed so that a text can be Python too."""
        path = ".".join(parts[0].children)
        if (module := self._modules.get(_IMPORTS.get(path, ""))) is None:
            raise self._source.error(
                _start(parts[0]), f"expected one of {listing(_IMPORTS)}; nothing is imported from text"
            )
        for name in parts[1:]:
            self._assign(name, self._attribute(module, name) if names else module, name)

    def _assign(self, target: Any, value: Any, sign: Place) -> None:
        kind = getattr(target, "type", None) or target.data
        if kind == "NAME" and target not in ("None", "True", "False", "format"):
            name = _normal(target)
            if inspect.ismethod(value):
                raise self._source.error(sign, f"expected ( after .{value.__name__}, to make a schedule", ScheduleError)
            if isinstance(value, tuple) and any(isinstance(element, self._schedule_type) for element in value):
                raise self._source.error(sign, "expected one schedule for a name, and a comma makes this a tuple")
            self.variables.pop(name, None)  # so that it counts as the latest
            self.variables[name], self.places[name] = value, target
            self._weights[name] = 1 if isinstance(value, (Tensor, Axis, self._schedule_type)) else self._weight
        elif kind == "several":
            names = _items(target)
            if not isinstance(value, tuple) or len(value) != len(names):
                found = f"{len(value)}" if isinstance(value, tuple) else describe(value)
                raise self._source.error(sign, f"expected {len(names)} values on the right, and found {found}")
            for name, each in zip(names, value):
                self._assign(name, each, sign)
        elif kind == "trailed" and [trailer.data for trailer in target.children[1:]] == ["subscript"]:
            func, key = self._value(target.children[0]), self._value(target.children[1].children[1])
            with self._at(_start(target)):
                if not isinstance(func, Func):
                    raise Error(f"expected a Func to define, and this is {describe(func)}")
                func[key] = value
        else:
            wanted = "the format before all else" if target == "format" else "a name, or a Func with its axes"
            raise self._source.error(_start(target), f"expected {wanted}, on the left of =")

    def _value(self, node: Any) -> Any:
        self._depth += 1
        if self._depth > 4 * MOST_NESTING:
            raise self._source.error(_start(node), "this nests too deeply; give a part of it a name")
        value = self._leaf(node) if isinstance(node, str) else getattr(self, f"_{node.data}")(node)
        self._depth -= 1
        return value

    def _leaf(self, token: Any) -> Any:
        self._weight += self._weights.get(_normal(token), 1)
        with self._at(token):
            if self._weight > MOST_WEIGHT:
                raise Error(
                    f"written out, this passes {MOST_WEIGHT:,} operations, which is the limit; make a part a Func"
                )
            if token.type != "NAME":
                return number(token) if token.type == "NUMBER" else string(token)
            name = _normal(token)
            for known in (self.variables, self._built_in):
                if name in known:
                    return known[name]
            if name in self._directives:
                raise Error(f"a directive follows a schedule, as in Schedule().{name}(...)")
            raise _unknown("name", name, [*self.variables, *self._modules, "Schedule"], self._built_in)

    def _several(self, node: Any) -> tuple[Any, ...]:
        values = tuple(map(self._value, _items(node)))
        pending, count = [(values, 1)], 0
        while pending:
            elements, depth = pending.pop()
            pending += [(element, depth + 1) for element in elements if isinstance(element, tuple)]
            if (count := count + len(elements)) > MOST_ELEMENTS or depth > MOST_NESTING:
                message = f"a tuple may hold {MOST_ELEMENTS:,} values, {MOST_NESTING} deep, at most"
                raise self._source.error(_start(node), message)
        return values

    def _chain(self, node: Any) -> Any:
        value = self._value(node.children[0])
        for sign, operand in zip(node.children[1::2], node.children[2::2]):
            right = self._value(operand)
            with self._at(sign):
                value = calculate(str(sign), value, right)
        return value

    def _prefixed(self, node: Any) -> Any:
        *signs, operand = node.children
        value = self._value(operand)
        self._weight += len(signs)
        for sign in reversed(signs):
            with self._at(sign):
                value = calculate(str(sign), value)
        return value

    def _trailed(self, node: Any) -> Any:
        value, place = self._value(node.children[0]), _start(node)
        for trailer in node.children[1:]:
            if trailer.data == "attribute":
                place = trailer.children[0]
                value = self._attribute(value, place)
            elif trailer.data == "call":
                value = self._call(value, trailer.children[1:], place)
            else:
                key = self._value(trailer.children[1])
                with self._at(place):
                    value = _subscript(value, key)
        return value

    def _attribute(self, value: Any, name: Any) -> Any:
        with self._at(name):
            if isinstance(value, dict):
                members = value | {"library": self._modules["library"]} if "Func" in value else value
                if name not in members:
                    raise _unknown("function", name, members)
                return members[name]
            if isinstance(value, self._schedule_type):
                if name not in self._directives:
                    raise ScheduleError(str(_unknown("directive", name, self._directives)))
                return getattr(value, name)
            fields = [field for kind, names in _FIELDS.items() if isinstance(value, kind) for field in names]
            if name not in fields:
                raise Error(f"{describe(value)} has no field {name}; it has {listing(fields)}")
            return value.dtype.name if name == "dtype" else getattr(value, name)

    def _call(self, function: Any, given: list[Any], place: Place) -> Any:
        arguments: list[Any] = []
        options: dict[str, Any] = {}
        for node in given:
            if getattr(node, "data", None) in ("named", "quoted"):
                token = node.children[node.data == "quoted"]
                name = self._leaf(token) if node.data == "quoted" else _normal(token)
                if name in options:
                    raise self._source.error(token, f"{name}= is given twice")
                options[name] = self._value(node.children[-1])
            elif options:
                raise self._source.error(_start(node), "expected name=value, as in the argument before")
            else:
                arguments.append(self._value(node))
        with self._at(place):
            result = self._invoke(function, arguments, options)
            if isinstance(result, Func):
                self.funcs.append((result, place))
            for what, count, most in (
                ("Funcs in one text", len(self.funcs), MOST_FUNCS),
                ("directives in one schedule", len(result) if inspect.ismethod(function) else 0, MOST_DIRECTIVES),
                ("values in one tuple", len(result) if isinstance(result, tuple) else 0, MOST_ELEMENTS),
            ):
                if count > most:
                    raise Error(f"there may be {most:,} {what} at most")
        return result._placed(self._source.where(place)) if inspect.ismethod(function) else result

    def _invoke(self, function: Callable[..., Any], arguments: list[Any], options: dict[str, Any]) -> Any:
        if not callable(function):
            raise Error(f"expected a function before (, and this is {describe(function)}")
        # A function may be handed on, as in then=relu, but not one that would make tensors or schedules unseen.
        for value in (*arguments, *options.values()):
            if isinstance(value, (dict, type, self._schedule_type)) or inspect.ismethod(value):
                raise Error(f"{describe(value)} cannot be an argument here")
        kind = ScheduleError if inspect.ismethod(function) else Error
        try:
            return function(*arguments, **options)
        except Error:
            raise
        except (TypeError, ValueError, AttributeError, ArithmeticError) as error:
            raise kind(f"expected {_usage(function)}: {str(error).rpartition('() ')[2]}") from None


def _start(node: Any) -> Any:
    while not isinstance(node, str):
        node = node.children[0]
    return node


def _items(node: Any) -> list[Any]:
    return [child for child in node.children if getattr(child, "type", None) not in ("COMMA", "ROUND", "SQUARE")]


def _normal(name: str) -> str:
    """A name as Python reads it, so that an accent is one letter however it was saved."""
    return unicodedata.normalize("NFKC", str(name))


def _subscript(value: Any, key: Any) -> Any:
    if isinstance(value, Tensor):
        return value[key]
    if not isinstance(value, tuple):
        raise Error(f"expected a tensor or a tuple before [, and this is {describe(value)}")
    if not isinstance(key, int) or not -len(value) <= key < len(value):
        raise Error(f"expected a whole number below {len(value)} in the brackets")
    return value[key]


def _unknown(kind: str, name: str, known: Iterable[str], others: Iterable[str] = ()) -> Error:
    known = list(known)
    if close := difflib.get_close_matches(str(name)[:100], [*known[-500:], *others], 1):
        return Error(f"unknown {kind} {str(name)!r}; did you mean {close[0]!r}?")
    return Error(f"unknown {kind} {str(name)!r}; expected one of {listing(known[-40:])}")


def _usage(function: Callable[..., Any]) -> str:
    shown = []
    for p in inspect.signature(function).parameters.values():
        if p.annotation != "Never" and not p.name.startswith("_"):
            shown.append(str(p.replace(annotation=p.empty)))
    return f"{function.__name__}({', '.join(shown)})"
