"""A step's loops or code as lines, with what the step changed, and the directives that shaped each line."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher
from typing import Literal, NamedTuple

_ALIKE = 0.6  # the likeness from which a new line counts as an old one, edited
_NEAR = 12  # old lines to either side, among which that one is sought


class Line(NamedTuple):
    text: str
    kernel: str | None  # the one that it belongs to
    mark: Literal["", "+", "-"] = ""
    directives: tuple[int, ...] = ()


def changed(before: Sequence[Line], after: Sequence[Line], directives: Sequence[int]) -> list[Line]:
    """The lines `after` these directives, among those that went. An edited line keeps its earlier directives too."""
    old, lines = [line for line in before if line.mark != "-"], list[Line]()
    for kind, gone, made in _opcodes(old, after):
        if kind == "equal":
            lines += (after[new]._replace(directives=old[was].directives) for was, new in zip(gone, made))
            continue
        lines += (old[was]._replace(mark="-", directives=()) for was in gone if old[was].text.strip(" }"))
        for n, line in enumerate(after[made.start : made.stop]):
            middle = gone.start + n * len(gone) // len(made)
            near = old[max(middle - _NEAR, gone.start) : min(middle + _NEAR, gone.stop)]
            own = (*_inherited(line, near), *directives)
            lines.append(line._replace(mark="+", directives=own) if line.text.strip(" }") else line)
    return lines


def differing(one: Sequence[Line], other: Sequence[Line]) -> tuple[list[int], list[int]]:
    """The numbers of the lines of each that the other lacks."""
    changes = [(gone, made) for kind, gone, made in _opcodes(one, other) if kind != "equal"]
    return [n for gone, _ in changes for n in gone], [n for _, made in changes for n in made]


def _opcodes(old: Sequence[Line], new: Sequence[Line]) -> Iterator[tuple[str, range, range]]:
    """The runs of lines that stay or change. A line that has only moved further in is the same."""
    before, after = ([line.text.strip().removesuffix(" {") for line in lines] for lines in (old, new))
    for kind, *ends in SequenceMatcher(None, before, after, autojunk=False).get_opcodes():
        yield kind, range(*ends[:2]), range(*ends[2:])


def _inherited(line: Line, near: Sequence[Line]) -> tuple[int, ...]:
    matcher, best, found = SequenceMatcher(None, b=line.text.strip()), _ALIKE, tuple[int, ...]()
    for old in near:
        matcher.set_seq1(old.text.strip())
        if old.directives and matcher.quick_ratio() > best and (likeness := matcher.ratio()) > best:
            best, found = likeness, old.directives
    return found
