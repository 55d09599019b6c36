"""Reads an array that a person typed or a spreadsheet saved. The declared shape decides between readings."""

import csv
import math
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from ..errors import ArgumentError
from .numerals import DECIMAL, Rows, is_number, numbers
from .terminal import note

Shape: TypeAlias = Sequence[int | None]  # None for a length that the array will tell
Lines: TypeAlias = dict[str, str]  # by their place, such as "line 3"

# A comment, but not a spreadsheet's #N/A or ####; a Markdown fence; and what NumPy prints round an array.
_UNREAD = re.compile(r"(?<!#)#(?![A-Z]+[/!?]|#++[,;\t\"]).*|^```.*|\b(np\.)?array(?=\()|,\s*dtype=\w+")
_SPELLINGS = str.maketrans("\u2212\u2013\u201c\u201d\u2018\u2019\u202f\u2009", "--\"\"''\xa0\xa0", "\ufeff\u200b\x1a")
_SPELLINGS |= {wide: wide - 0xFEE0 for wide in range(0xFF01, 0xFF5F)}  # full-width forms
_WORD = re.compile(r"(?<![^\W_])(?!(?:inf|infinity|nan|na|null|none|true|false)\b)[^\W\d_]{2}|[\u2e80-\ud7a3]", re.I)
_MISSING = re.compile(r"#[A-Z]+[/!?]\S*|\bn/?a\b|\bnull\b|\bnone\b|\btrue\b|\bfalse\b", re.I)
_BETWEEN = r"[\s,;|\"'\[\](){}]+"


def read_typed(text: str, shape: Shape, what: str) -> NDArray[np.object_]:
    """Reads typed numbers into an array of Python numbers, so that a whole one stays exact."""
    try:
        titles, lines = _titled(_lines(text))
        rows, divisor = _unbracketed(lines)
        _check_nesting(lines, shape)
        array = _read(rows, shape, table=bool(titles) or len(rows) > 1)
        _check_headings(titles, rows)
        if divisor is not None:
            if math.isinf(divisor) or any(
                math.isinf(each / divisor) != math.isinf(each) for each in array.ravel().tolist()
            ):
                raise ArgumentError("its divisor or a quotient is too large for float64")
            array = np.asarray(array / divisor, object)
    except (ArgumentError, csv.Error) as error:
        raise ArgumentError(f"{what}: {error}") from None
    if said := [place for place, line in titles.items() if not line.startswith("sep=")]:
        note(f"{what}: {said[0] + ' is' if len(said) == 1 else f'{len(said)} lines are'} skipped as a title")
    return array


def _lines(text: str) -> Lines:
    """The lines that hold more than separators or a rule."""
    text = re.sub(r"(?<!\d)'|'(?!\d{3})", '"', text.translate(_SPELLINGS))  # Swiss thousands keep theirs
    text = re.sub(r"(?<!\d)\xa0|\xa0(?!\d{3}(?!\d))|[^\S\t\r\n\f\v\xa0\x85\u2028\u2029]", " ", text)
    lines = {f"line {n}": _UNREAD.sub("", line).strip(" ") for n, line in enumerate(text.splitlines(), 1)}
    return {place: line for place, line in lines.items() if not re.fullmatch(r"[\s,;\"]*|\|[-:| ]*|[-=_]{4,}", line)}


def _delimiter(line: str) -> str:
    bare = re.sub(r'"[^"]*"', '""', line).strip()
    return next((mark for mark in "\t;|," if mark in bare), "\t" if "\t" in line else " ")


def _cells(line: str, delimiter: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]


def _all_numbers(text: str) -> bool:
    return bool(parts := list(filter(None, re.split(_BETWEEN, text)))) and all(map(is_number, parts))


def _count(line: str) -> int:
    return sum(map(is_number, re.split(_BETWEEN, line)))


def _titled(lines: Lines) -> tuple[Lines, Lines]:
    """The titles and headings, and the rest. A line that could be a row with a slip in it is no title."""

    def wordy(line: str) -> bool:
        parts = [part for part in re.split(_BETWEEN, _MISSING.sub("0", line)) if part]
        named = bool(parts) and all(part[0].isalpha() and not is_number(part) for part in parts)
        return named or any(map(_WORD.search, parts))

    texts = list(lines.values())
    count = next((n for n, line in enumerate(texts) if not wordy(line)), None)
    if count is None:  # for the error to name a word among numbers, and not a heading
        count = next((n for n, line in enumerate(texts) if _count(line)), 0)
    if not count:
        return {}, lines
    width = len(_cells(texts[count], delimiter := _delimiter(texts[count])))
    for place, line in list(lines.items())[:count]:
        cells = _cells(line, delimiter)
        if any(map(_all_numbers, cells)) and (len(cells) == width or _count(line) >= _count(texts[count])):
            odd = next((cell for cell in cells if cell and not _all_numbers(cell)), line)
            raise ArgumentError(
                f"{place} has {odd[:30]!r}, which is not a number; if that line is a title, start it with #"
            )
    return dict(list(lines.items())[:count]), dict(list(lines.items())[count:])


def _check_headings(titles: Lines, lines: Lines) -> None:
    """Refuses headings that leave the columns in doubt.

    pandas and R write the rows' numbers under an empty heading. A column that has one is not mere margin.
    """
    if not titles:
        return
    (place, heading), (top, row) = list(titles.items())[-1], next(iter(lines.items()))
    names, cells = _cells(heading, _delimiter(row)), _cells(row, _delimiter(row))
    if len(names) == len(cells) > 1 and all(names[1:]):
        if cells[0] and not names[0]:
            raise ArgumentError(f"{place} has no heading for column 1, which may number the rows; delete it or name it")
        if name := next((name for name, cell in zip(names, cells) if name and not cell and names[0]), None):
            raise ArgumentError(f"{top} has an empty cell under {name[:30]!r}; write 0 or nan there")


def _unbracketed(lines: Lines) -> tuple[Lines, float | None]:
    """The text with a line for each row in brackets, and what a bracketed array is divided by."""
    if not lines:
        raise ArgumentError("it holds no numbers")
    text = "\n".join(lines.values())
    if text.count("/") == 1 and re.search(r"\d[\s,;]+[-+.\d]*\d(\s+/\s*|/\s+)[\d.]+\s*$", text):
        raise ArgumentError("its / would divide only the last number; to divide all, write [1 2 1] / 4")
    text = re.sub(r"(?<! ) *+/ *", "/", text).translate(str.maketrans("({)}", "[[]]"))
    if "[" not in text and "]" not in text:
        return dict(zip(lines, text.split("\n"))), None
    text, divisor = re.sub(r'"(?=\[)|(?<=\])"', "", text).replace("\t", " "), None
    if text.count("[") != text.count("]"):
        raise ArgumentError("its brackets do not pair up")
    if scaled := re.fullmatch(rf"(.*\])/({DECIMAL})\s*", text, re.S | re.A):
        text, divisor = scaled[1], float(scaled[2])
    if divisor == 0:
        raise ArgumentError("it is divided by zero")
    if stray := re.search(r"[^][\s,;]+", re.sub(r"\[[^][]*\]", "", text)):
        raise ArgumentError(f"{stray[0][:30]} stands outside the brackets that others have; write -3, and not (3)")
    if text.count("[") > 1:  # brackets make the rows, and a long one may be wrapped
        text = re.sub(r"\][\s,;]*", "\n", text.replace("\n", " "))
    if not (rows := [row.strip() for row in re.sub(r"[\[\]]", " ", text).split("\n") if re.search(r"[^\s,;]", row)]):
        raise ArgumentError("it holds no numbers")
    return {f"row {n}": row for n, row in enumerate(rows, 1)}, divisor


def _check_nesting(lines: Lines, shape: Shape) -> None:
    """Refuses brackets that group the rows otherwise than the declared shape does. Axes of one element do not count."""
    opened, counts = [0], defaultdict[int, set[int]](set)  # of the lists in a list: so far, and at each depth
    for bracket in re.findall(r"[][(){}]", "".join(lines.values())):
        if bracket in "[({":
            opened[-1] += 1
            opened.append(0)
        elif len(opened) > 1 and (count := opened.pop()):
            counts[len(opened)].add(count)
    counts[0].add(max(opened[0], 1))
    outer = [lengths for _, lengths in sorted(counts.items()) if lengths != {1}]
    if len(outer) > 1 and outer != [{length} for length in shape[:-1] if length != 1]:
        if any(len(lengths) > 1 for lengths in outer):
            raise ArgumentError("its brackets hold groups of different numbers of rows")
        raise _misfit(f"{'x'.join(str(min(lengths)) for lengths in outer)} rows", shape)


def _read(lines: Lines, shape: Shape, table: bool) -> NDArray[np.object_]:
    place, first = next(iter(lines.items()))
    if not table and re.fullmatch(r'"[^"]*"', first):  # quotes that a shell left on
        lines = {place: (first := first[1:-1])}
    if typed := not table and ";" in first:  # a semicolon ends a row; between lines, it parts numbers
        lines = {f"row {n}": row.strip() for n, row in enumerate(first.rstrip("; \t").split(";"), 1)}
    if (not typed or '"' in first) and (rows := _spreadsheet(lines, shape)):
        return _fitted(rows, shape, semicolons=not typed and _delimiter(first) == ";")
    lines = {place: line.replace('"', "").strip().rstrip("; \t") for place, line in lines.items()}
    between = {place: re.split(r"\s*[,;]\s*|\s+", line.rstrip(",; \t")) for place, line in lines.items()}
    within = {place: re.split(r"[ \t]*;[ \t]*|[ \t]+", line) for place, line in lines.items()}
    doubtful = [(place, cell) for place, row in within.items() for cell in row if re.search("[,\xa0]", cell)]
    if not doubtful or not all(is_number(cell) for row in within.values() for cell in row):
        return _fitted(_trimmed(between), shape)
    if _shaped(within, shape) is None:
        return _fitted(between, shape)
    if _shaped(between, shape) is None:  # 100,200,300 is likelier a list of the wrong length than one number
        return _fitted(between if any(cell.count(",") > 1 for _, cell in doubtful) else within, shape)
    # Both fit. Bare lines of commas are CSV, unless a number would start with a needless 0.
    bare = all(len(row) == 1 for row in within.values()) and not any(re.search(r"\xa0|,0\d", c) for _, c in doubtful)
    if bare and (doubtful[0][1].count(",") > 1 or (len(shape) > 1 and (table or len(lines) == 1))):
        return _fitted(between, shape)
    raise ArgumentError(
        f"{doubtful[0][0]} has {doubtful[0][1][:30]!r}, whose marks may part numbers or be decimal or for thousands; "
        "write 0.5 for a half and 1000 for a thousand, or a space after each comma"
    )


def _spreadsheet(lines: Lines, shape: Shape) -> Rows | None:
    """The cells, if tabs, semicolons, bars or quotes show where they end, so that commas may lie in them."""
    text = "\n".join(line.rstrip("; ") for line in lines.values())
    delimiter = _delimiter(text)
    if delimiter in ", " and '"' not in text:
        return None
    rows = _trimmed({place: _cells(line, delimiter) for place, line in lines.items()})
    if any(not is_number(cell) and _all_numbers(cell) for row in rows.values() for cell in row):
        return None  # several in a cell
    if '"' not in text and all((len(row) if len(shape) > 1 else sum(map(bool, row))) == 1 for row in rows.values()):
        return None  # a list, whose separators only stand at the ends of its lines
    if delimiter == "\t" and len(shape) > 1 and all(sum(map(bool, row)) == shape[-1] for row in rows.values()):
        return {place: list(filter(None, row)) for place, row in rows.items()}  # tabs that only line them up
    return rows


def _trimmed(rows: Rows) -> Rows:
    """The table without the empty columns at either side."""
    start = min(next((n for n, cell in enumerate(row) if cell), len(row)) for row in rows.values())
    end = max(next((n for n in range(len(row), 0, -1) if row[n - 1]), 0) for row in rows.values())
    return {place: row[start:end] for place, row in rows.items()}


def _fitted(rows: Rows, shape: Shape, semicolons: bool = False) -> NDArray[np.object_]:
    values = numbers(rows, semicolons)
    if (lengths := _shaped(rows, shape)) is not None:
        return np.array(values, object).reshape(lengths)
    top, first = next(iter(rows.items()))
    if odd := next((place for place, row in rows.items() if len(row) != len(first)), None):
        raise ArgumentError(f"{odd} has {len(rows[odd])} numbers, and {top} has {len(first)}")
    raise _misfit(f"{len(rows)}x{len(first)} numbers", shape)


def _misfit(found: str, shape: Shape) -> ArgumentError:
    wanted = "x".join("any" if length is None else str(length) for length in shape) or "one number"
    hint = "; give it as a .npy file" if len(shape) > 2 and None in shape else ""
    return ArgumentError(f"it has {found}, and is declared {wanted}{hint}")


def _shaped(rows: Rows, shape: Shape) -> tuple[int, ...] | None:
    """The shape that the rows fill, if they fit the declared one.

    Rows are the last axis. One row, or one column, may also hold all the cells of a fixed shape in order.
    """
    if len(widths := {len(row) for row in rows.values()}) > 1:
        return None
    table, fixed = (len(rows), widths.pop()), tuple(length for length in shape if length is not None)
    if len(fixed) == len(shape):
        fits = math.prod(table) == math.prod(fixed) and (1 in table or (len(shape) > 1 and table[1] == shape[-1]))
        return fixed if fits else None
    lengths = (math.prod(table),) if len(shape) == 1 and 1 in table else (1,) * (len(shape) - 2) + table
    fits = len(lengths) == len(shape) and all(length in (None, n) for length, n in zip(shape, lengths))
    return lengths if fits and all(length == 1 for length in shape[:-2]) else None
