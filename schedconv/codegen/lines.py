"""Breaks long lines of C at their loosest joints."""

import re

WIDTH = 110
_TEMPLATE_END = re.compile(r", \d+>")
_JOINTS = (" ? ", " : ", " || ", " && ", " = ", " += ", ", ", " + ", " - ", " * ")  # loosest first
_AT_THE_END = (" = ", " += ", ", ")  # the others start the next line


def wrapped(line: str, indent: str) -> list[str]:
    lines, lead, depth = [], indent, 0
    while len(lead + line) > WIDTH:
        choices, level = list[tuple[int, int, int]](), depth
        for end, letter in enumerate(line):
            if choices and end >= WIDTH - len(lead) - 3:
                break
            level += (letter in "([") - (letter in ")]")
            for looseness, text in enumerate(_JOINTS) if end > 20 and letter in " ," else ():
                if line.startswith(text, end) and not _TEMPLATE_END.match(line, end):
                    choices.append((level, looseness, -end))
        if not choices:
            break
        depth, joint, end = min(choices)
        end = -end + (len(_JOINTS[joint].rstrip()) if _JOINTS[joint] in _AT_THE_END else 0)
        lines.append(lead + line[:end])
        line, lead = line[end:].lstrip(), indent + "    "
    return [*lines, lead + line]
