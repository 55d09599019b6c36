"""Values without the names of their tensors, so that the work for equal layers is done once."""

import dataclasses
import io
import pickle
from collections import defaultdict
from functools import cache
from types import FunctionType, NoneType
from typing import Any

import numpy as np

from .expr import Buffer, Known, Named
from .index import Index
from .program import GLOBAL_NAMES

FEWEST_KERNELS = 9  # among which enough may be equal to pay for their forms
SHORT_NAME = 10  # letters. A twin's names are as long as the real ones, or else both are longer than this
_PLAIN = int, float, bool, bytes, NoneType
# In a twin each name starts with a letter from here on, which is found again in any text that is made from it.
_FIRST_LETTER, _LETTERS, _FILLER = 0x4E01, 20_000, "\u4e00"


class _NoForm(Exception):
    pass


def form_of(value: object) -> "Form | None":
    """None if the value is too deep, or holds more than plain data."""
    try:
        return Form(value)
    except (_NoForm, RecursionError):
        return None


class Form:
    """A value's structure as a `key`, with numbers for its tensors' names and for the parts known by identity.

    A `twin` is made from the key alone, so what is worked out from it holds for all values with that key. Their
    forms `unpack` such an answer with their own parts and names in it.
    """

    def __init__(self, value: object) -> None:
        self._parts: list[object] = [*GLOBAL_NAMES]
        self._numbers = {id(part): n for n, part in enumerate(self._parts)}
        self._letters: dict[str, str] = {}
        self.key = self._key(value)
        if len(self._letters) > _LETTERS:
            raise _NoForm
        self._names = {ord(letter): name for name, letter in self._letters.items()} | {ord(_FILLER): ""}

    def _key(self, value: Any) -> Any:
        kind: Any = type(value)
        if kind is Index:
            return Index, value.const, *[(self._key(atom), factor) for atom, factor in value.terms.items()]
        if id(value) in self._numbers:
            return "part", self._numbers[id(value)]
        if kind in _PLAIN or (kind is str and value.isascii()) or isinstance(value, np.dtype):
            return "plain", kind, value
        if kind in (tuple, list):
            return kind, *map(self._key, value)
        if kind in (set, frozenset):
            return kind, *map(self._key, sorted(value, key=lambda each: self._numbers.get(id(each), 0)))
        if kind is dict or (kind is defaultdict and value.default_factory is list):
            return kind, *map(self._key, value.items())
        if kind is FunctionType and not value.__closure__:
            return "plain", kind, value
        kind, fields, by_identity = _record(kind)
        own = [self._letter(getattr(value, f)) if named else self._key(getattr(value, f)) for f, named in fields]
        if by_identity:
            self._add(value)
        return kind, *own

    def _letter(self, name: object) -> Any:
        if not isinstance(name, str):
            return self._key(name)
        letter = self._letters.setdefault(name, chr(_FIRST_LETTER + len(self._letters)))
        return "plain", str, letter.ljust(min(len(name), SHORT_NAME + 1), _FILLER)

    def _add(self, part: object) -> None:
        self._numbers[id(part)] = len(self._parts)
        self._parts.append(part)

    def twin(self) -> tuple[Any, "Form"]:
        """A value with this key and letters for names, and its form."""
        form = Form(None)

        def made(key: Any) -> Any:
            kind, *rest = key
            if kind in ("plain", "part"):
                return rest[1] if kind == "plain" else form._parts[rest[0]]
            if kind is Index:
                return Index({made(atom): factor for atom, factor in rest[1:]}, rest[0])
            values = [made(each) for each in rest]
            if kind in (tuple, list, set, frozenset, dict, defaultdict):
                return defaultdict(list, values) if kind is defaultdict else kind(values)
            _, fields, by_identity = _record(kind)
            record = kind(**{name: value for (name, _), value in zip(fields, values)})
            if by_identity:
                form._add(record)
            return record

        return made(self.key), form

    def pack(self, answer: object) -> bytes:
        """Only a twin's answer may hold names, since others cannot be told from the rest of a text."""
        numbers = self._numbers

        class Writer(pickle.Pickler):
            def persistent_id(self, value: Any) -> Any:
                if type(value) is str:
                    return None if value.isascii() else value
                return (value.name,) if isinstance(value, np.dtype) else numbers.get(id(value))

        Writer(file := io.BytesIO()).dump(answer)
        return file.getvalue()

    def unpack(self, packed: bytes) -> Any:
        parts, names = self._parts, self._names

        class Reader(pickle.Unpickler):
            def persistent_load(self, key: Any) -> Any:
                if type(key) is int:
                    return parts[key]
                return key.translate(names) if type(key) is str else np.dtype(*key)

        return Reader(io.BytesIO(packed)).load()


@cache
def _record(kind: Any) -> tuple[type, list[tuple[str, bool]], bool]:
    """The class in a twin, the fields with whether each may name a tensor, and whether it is known by identity."""
    if not dataclasses.is_dataclass(kind) or not isinstance(kind, type):
        raise _NoForm
    if issubclass(kind, Buffer) and not issubclass(kind, Known):  # a Func's buffer holds all the algorithm behind it
        kind = Buffer
    naming = ("name",) if issubclass(kind, Buffer | Named) else ("tensor", "func")
    fields = [(each.name, each.name in naming) for each in dataclasses.fields(kind) if each.compare]
    return kind, fields, kind.__eq__ is object.__eq__
