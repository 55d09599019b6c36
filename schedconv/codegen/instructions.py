"""Prints a tensor-core instruction of the table as a small function, with the PTX inside."""

import textwrap
from collections.abc import Iterable, Sequence

from ..ir.tensor_cores import OPERAND_TYPES, TRANSPOSABLE_BYTES, Instruction, Strides
from .lines import WIDTH

# The order of a thread's registers in PTX: for accumulators two columns of each row in turn, for a fragment one word.
_FIRST_WORDS = ("x[0][0]", "x[1][0]", "x[0][1]", "x[1][1]")


def function_name(instruction: Instruction) -> str:
    return "wgmma" if instruction.asynchronous else "mma"


def definition(instruction: Instruction, ctypes: Sequence[str], strides: Sequence[Strides | None]) -> str:
    """The C function that holds an instruction's PTX.

    `ctypes` are of the accumulators and the two operands. An operand with `strides` comes by descriptor.
    """
    accumulator, *types = ctypes
    rows, columns = instruction.accumulators_shape
    fragments = [f"[{groups}][{terms}]" for groups, terms in map(instruction.fragment_shape, range(2))]
    parameters, described = [f"{accumulator} (&d)[{rows}][{columns}]"], strides[0] is not None
    for name, ctype, each, fragment in zip("ab", types, strides, fragments):
        descriptor = each and f"{'Transposed' * each.transposed}Descriptor<{ctype}> {name}"
        parameters.append(descriptor or f"const {ctype} (&{name}){fragment}")
    lines = [
        f"// d += a times the transpose of b, for {instruction.rows} x {instruction.columns} accumulators.",
        f"__device__ inline void {function_name(instruction)}({', '.join(parameters)}) {{",
    ]
    lines += [] if described else ["  const auto& x = (const unsigned (&)[2][2])a;"]
    kind = '"+f"' if instruction.accumulator.kind == "f" else '"+r"'
    first = ['"l"(a.bits)'] if described else [f'"r"({word})' for word in _FIRST_WORDS]
    if not instruction.asynchronous:
        accumulators = [f"{kind}(d[{row}][2 * n{' + 1' * column}])" for row in range(2) for column in range(2)]
        second = ['"r"(y[n][0])', '"r"(y[n][1])']
        lines += [f"  const auto& y = (const unsigned (&)[{columns // 2}][2])b;", "  #pragma unroll"]
        lines += [f"  for (int n = 0; n < {columns // 2}; ++n)"]
        text = f"{instruction.ptx} {_list(0, 4)}, {_list(4, 4)}, {_list(8, 2)}, {_list(0, 4)};"
        return "\n".join([*lines, *_asm(text, accumulators, first + second, "    "), "}"])
    count = rows * columns
    accumulators = [f"{kind}(d[{n // 2 % 2}][{n // 4 * 2 + n % 2}])" for n in range(count)]
    flags = ["1"]  # add to the accumulators
    flags += ["1", "1"] * (instruction.accumulator.kind == "f")  # negate neither operand
    if OPERAND_TYPES[instruction.types[0]].bytes == TRANSPOSABLE_BYTES:
        flags += [str(int(each.transposed)) for each in strides if each]
    operands = _list(0, count), f"%{count}" if described else _list(count, 4), f"%{count + len(first)}", *flags
    text = f"{instruction.ptx} {', '.join(operands)};"
    return "\n".join([*lines, *_asm(text, accumulators, [*first, '"l"(b.bits)'], "  "), "}"])


def _list(first: int, count: int) -> str:
    return f"{{{', '.join(f'%{first + n}' for n in range(count))}}}"


def _asm(text: str, outputs: Iterable[str], inputs: Iterable[str], indent: str) -> list[str]:
    inner, width = indent + "    ", WIDTH - len(indent) - 8
    lines = [f"{indent}asm volatile(", *(f'{inner}"{line} "' for line in textwrap.wrap(text, width))]
    for operands in (outputs, inputs):
        words = textwrap.wrap(", ".join(operand.replace(" ", "~") for operand in operands), width)
        lines += [f"{inner}{' :'[not n]} {line.replace('~', ' ')}" for n, line in enumerate(words)]
    return [*lines[:-1], lines[-1] + ");"]
