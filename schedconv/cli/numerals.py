"""Reads the cells of a table as numbers, all with a decimal point or all with a decimal comma."""

import math
import re
from typing import TypeAlias

from ..errors import ArgumentError

Rows: TypeAlias = dict[str, list[str]]  # by their place, such as "line 3"

DECIMAL = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?"


def _pattern(point: str, group: str) -> re.Pattern[str]:
    """A number with these marks. Thousands may also be marked by spaces or apostrophes, or in pairs as in India."""
    groups = rf"(?:[{group}]\d{{3}})+|(?:[ \xa0']\d{{3}})+|(?:[{group}]\d\d)+[{group}]\d{{3}}"
    fraction = r"(?:\.\d*)?" if point == "." else r"(?:,\d+)?"
    digits = rf"(?:\d+|[1-9]\d{{0,2}}(?:{groups})){fraction}" + r"|\.\d+" * (point == ".")
    return re.compile(rf"([-+]?(?:(?:{digits})(?:e[-+]?\d+)?|inf|infinity|nan))(?:/({DECIMAL}))?", re.I | re.A)


_POINT, _COMMA = _pattern(".", ","), _pattern(",", ".")
_PLAIN = {_POINT: str.maketrans("", "", ", \xa0'"), _COMMA: str.maketrans(",", ".", ". \xa0'")}


def is_number(cell: str) -> bool:
    return bool(_POINT.fullmatch(cell) or _COMMA.fullmatch(cell))


def numbers(rows: Rows, semicolons: bool) -> list[float]:
    """The cells' values, by rows. Between `semicolons`, which come with decimal commas, 1.234 is doubtful too."""
    cells = [(place, cell) for place, row in rows.items() for cell in row]
    style = _style(cells, semicolons)
    marks, values = _PLAIN[style], []
    for place, cell in cells:
        if not cell:
            column = rows[place].index("") + 1
            raise ArgumentError(f"{place} has an empty cell in column {column}; write 0 or nan there")
        if not (match := style.fullmatch(cell)):
            raise ArgumentError(f"{place} has {cell[:30]!r}, which is not a number; correct it or delete the line")
        if not (divisor := float(match[2] or 1)):
            raise ArgumentError(f"{place} has {cell[:30]}, which divides by zero")
        plain = match[1].translate(marks)
        value = int(plain) if plain.lstrip("+-").isdigit() and len(plain) < 30 else float(plain)
        value = value / divisor if match[2] else value
        if math.isinf(divisor) or (math.isinf(value) and "inf" not in plain.lower()):
            raise ArgumentError(f"{place} has {cell[:30]}, which is too large for float64; an infinity is written inf")
        values.append(value)
    return values


def _style(cells: list[tuple[str, str]], semicolons: bool) -> re.Pattern[str]:
    """The pattern of the table's numbers. A cell that can be read in only one way settles it for the rest."""
    marked = [(place, cell) for place, cell in cells if "," in cell or "." in cell]
    if not semicolons and not any("," in cell for _, cell in marked):
        return _POINT
    point, comma = (
        next(
            (f"{place} has {cell[:30]}" for place, cell in marked if one.fullmatch(cell) and not other.fullmatch(cell)),
            None,
        )
        for one, other in ((_POINT, _COMMA), (_COMMA, _POINT))
    )
    if point and comma:
        raise ArgumentError(f"{point} and {comma}, whose decimal marks differ; use one of them throughout")
    if not point and not comma and (doubtful := next((each for each in marked if is_number(each[1])), None)):
        place, cell = doubtful
        mark, whole = "comma" if "," in cell else "point", re.sub("[,.]", "", cell)
        raise ArgumentError(
            f"{place} has {cell}, which may have a decimal {mark} or one for thousands; "
            f"save the numbers with no such marks, as {whole}, or write this one as {cell}0 if it is decimal"
        )
    return _COMMA if comma else _POINT
