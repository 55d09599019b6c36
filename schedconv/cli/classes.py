"""Turns a classifier's scores into its likeliest classes, by name."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import ArgumentError, printable
from ..files import read_text
from .terminal import note

_MOST_CHARACTERS = 1 << 24


@dataclass(frozen=True)
class Guess:
    index: int
    label: str
    probability: float


def labels_for(count: int, path: Path | None, stored: str | None) -> list[str]:
    """The classes' names: from the file, or else those `stored` in the model, or else the numbers."""
    labels = _read_labels(path) if path else _lines(stored or "")
    if len(labels) == count:
        return labels
    if path:
        raise ArgumentError(f"the model has {count:,} classes, and {path} names {len(labels):,}; give one a line")
    if labels:
        note(f"the model has {count:,} classes, and its metadata names {len(labels):,}, so they go by their numbers")
    return [str(number) for number in range(count)]


def _read_labels(path: Path) -> list[str]:
    if len(text := read_text(path, _MOST_CHARACTERS)) > _MOST_CHARACTERS or "\0" in text:
        raise ArgumentError(f"{path} is binary or too long; expected text with a label on each line")
    if path.suffix.lower() != ".json":
        return _lines(text)
    try:
        names = json.loads(text)
        if isinstance(names, dict):
            names = names.get("id2label", names)
            names = [names[str(number)] for number in range(len(names))]
    except (ValueError, KeyError, TypeError, RecursionError):
        names = None
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise ArgumentError(f'{path} must hold a JSON list of names, or names by number as in {{"0": "cat"}}')
    return names


def _lines(text: str) -> list[str]:
    """The names on the lines, without the quotes that a spreadsheet puts round one that has a comma."""
    lines = [" ".join(line.split()) for line in text.splitlines() if line.strip()]
    return [line[1:-1].replace('""', '"') if len(line) > 2 and line[0] == line[-1] == '"' else line for line in lines]


def guesses(scores: NDArray[Any], labels: Sequence[str], top: int, what: str) -> list[Guess]:
    """The `top` classes. Scores all from 0 to 1, as after a softmax or a sigmoid, are probabilities already."""
    scores = scores.astype(np.float64).ravel()
    if not np.isfinite(scores).all():
        raise ArgumentError(f"the scores of {what} are not all finite; check the input's scale, or try --dtype float32")
    if scores.min() < 0 or scores.max() > 1:
        powers = np.exp(scores - scores.max())
        scores = powers / powers.sum()
    return [Guess(n, labels[n], float(scores[n])) for n in np.argsort(-scores, kind="stable")[:top].tolist()]


def as_lines(title: str, found: Sequence[Guess]) -> str:
    return printable(f"{title}\n" + "".join(f"{guess.probability:8.1%}  {guess.label}\n" for guess in found))
