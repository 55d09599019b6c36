"""Puts the two files together."""

import os
import re
import textwrap
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from ...errors import ArgumentError
from ...files import read_text, write_whole
from ...ir.hardware import VECTOR_BYTES
from ...ir.text import show_indices
from ...lang.algorithm.shapes import bound_sizes
from ..helpers import HELPERS
from ..lines import WIDTH, wrapped
from ..names import comment, identifier
from ..statements import heading
from ..variants import Variants
from .choices import choices_for
from .launcher import Launcher, goes_as_bits
from .support import INCLUDES, SUPPORT

MARK = "// Exported by schedconv, which replaces this file when it exports again."
# On the include path, a header of one of these names would hide the system's.
_SYSTEM_HEADERS = """alloca assert complex ctype cuda elf endian err errno error fcntl features fenv glob inttypes
limits link locale malloc math memory mma paths poll pthread regex sched search setjmp signal stdarg stdbool stddef
stdint stdio stdlib string strings time unistd values wait wchar wctype"""
_PURPOSES = {
    "usual": "For aligned arrays, rows of whole vectors, and indices of 32 bits.",
    "ragged": "For rows of any length.",
    "long_sums": "For aligned arrays and rows, with sums that 32 bits may not serve.",
    "general": "For any call.",
}


def export(variants: Variants, bound: Mapping[str, NDArray[Any]], folder: Path, name: str | None) -> tuple[Path, Path]:
    contents = {folder / file: text.encode() for file, text in _files(variants, bound, name).items()}
    for path in contents:
        if os.path.isfile(path) and not read_text(path, len(MARK)).startswith(MARK):
            raise ArgumentError(
                f"{path} was not exported by schedconv, and would be lost; choose another folder or name"
            )
    write_whole(contents)
    source, header = contents
    return source, header


def _files(variants: Variants, bound: Mapping[str, NDArray[Any]], name: str | None) -> dict[str, str]:
    """The text of the .cu and of the .h, by file name. The `bound` arrays are written into the first."""
    pipeline = variants.pipeline
    if name is None:
        name = identifier(pipeline.output.name).rstrip("_")
        name += "_kernel" * (name.lower() in _SYSTEM_HEADERS.split())
    elif not (isinstance(name, str) and re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,99}", name)):
        raise ArgumentError(
            f"name= names C files and a function, so it takes ASCII letters, digits and _, not {name!r}"
        )
    shapes = {key: array.shape for key, array in bound.items()}
    known = bound_sizes(pipeline, shapes)
    choices = choices_for(variants, known, bound)
    first, source, function = choices[0].program, choices[0].source, f"{name}_launch"
    launcher = Launcher(
        pipeline, variants.arch, known, shapes, [*_PURPOSES, *source.symbols.values(), *source.structs.values()]
    )
    held = {key: launcher.names.declare((key, "held"), f"{key}_bound") for key in bound}
    body = list(launcher.body(choices, held))

    # Helpers that take indices differ with their width, so each namespace has its own.
    used = launcher.helpers.union(*(choice.source.helpers for choice in choices))
    common = [helper.text for key, helper in HELPERS.items() if key in used and "INDEX" not in helper.text]
    # The programs may differ in how an operand reaches the tensor cores, and so in their instructions.
    declarations = dict.fromkeys(text for choice in choices for text in choice.source.declarations)
    parts = ["\n".join([*common, *declarations])]
    for choice in choices:
        own = [text for key, text in choice.source.helpers.items() if "INDEX" in HELPERS[key].text]
        parts += [f"{comment(_PURPOSES[choice.namespace])}\nnamespace {choice.namespace} {{", "\n".join(own)]
        parts += [*choice.source.definitions, f"}}  // namespace {choice.namespace}"]
    by_value = {buffer.name for buffer in first.inputs if buffer.space == "parameter"}
    parts += ["\n".join(_array(held[key], bound[key], key not in by_value)) for key in launcher.fetched]
    parts += [text for key, text in SUPPORT.items() if key in launcher.support]
    includes = sorted({"cstring", *(file for key in launcher.support for file in INCLUDES.get(key, ()))})
    command = _command(name, first.target(variants.arch))
    top = [MARK, *heading(first), comment(f"Build with: {command}"), f'#include "{name}.h"', ""]
    top += [f"#include <{file}>" for file in ("cuda_runtime.h", *includes)]
    launch = "\n".join([*wrapped(f'extern "C" {launcher.signature(function)} {{', ""), *body, "}"])
    text = "\n\n".join(filter(None, ["\n".join(top), "namespace {", *parts, "}  // namespace", launch])) + "\n"
    return {f"{name}.cu": text, f"{name}.h": "\n".join(_header(name, function, launcher, bool(source.symbols))) + "\n"}


def _command(name: str, target: str) -> str:
    """The command that builds the file.

    `-arch=sm_90a` would also build PTX for later cards, which cannot hold a `wgmma`.
    """
    flag = f"-gencode=arch={target.replace('sm', 'compute')},code={target}" if target[-1] == "a" else f"-arch={target}"
    return f"nvcc -std=c++17 {flag} -c {name}.cu"


def _array(name: str, values: NDArray[Any], on_device: bool) -> Iterator[str]:
    """The definition of a bound array, as bits, which keeps every value exact."""
    words = values.reshape(-1).view(f"u{values.itemsize}")
    yield comment(f"The bits of {values.dtype} values of shape {values.shape}.")
    place = f"alignas({VECTOR_BYTES}) __device__" if on_device else "const"
    yield f"{place} uint{8 * values.itemsize}_t {name}[{max(words.size, 1)}] = {{"
    each = (WIDTH - 2) // (2 * values.itemsize + 4)
    elements = [f"{word:#0{2 * values.itemsize + 2}x}," for word in words.tolist()]
    yield from ("  " + " ".join(elements[start : start + each]) for start in range(0, len(elements), each))
    yield "};"


def _header(name: str, function: str, launcher: Launcher, takes_turns: bool) -> Iterator[str]:
    guard, outputs = f"SCHEDCONV_{name}_H", launcher.pipeline.outputs
    yield from (MARK, f"#ifndef {guard}", f"#define {guard}", "")
    yield from (f"#include <{file}.h>" for file in ("cuda_runtime_api", "stdbool", "stdint"))
    yield from ("", "#ifdef __cplusplus", 'extern "C" {', "#endif", "")
    yield comment(f"Computes {launcher.pipeline.name} on `stream`, on the current device, and does not wait for it.")
    yield comment("Arrays are dense, row-major and in device memory:")
    for buffer in launcher.given:
        role = "output" if buffer in outputs else "input" if buffer.shape else "by value"
        kind = buffer.dtype.name + ", as its bits" * goes_as_bits(buffer.dtype)
        shape = f", shape ({show_indices(buffer.shape)})" * bool(buffer.shape)
        yield comment(f"  {launcher.names[buffer.name]}: {role}, {kind}{shape}")
    notes = (
        "Returns cudaErrorInvalidValue, having done nothing, for sizes at which a read would leave its array, for a "
        "null array, and for an output that overlaps another array. Any other error is CUDA's own."
    )
    if takes_turns:
        notes += (
            " Calls share __constant__ memory and take turns with it, except in a CUDA graph: launch one while no "
            "other call is running."
        )
    yield from map(comment, textwrap.wrap(notes, WIDTH - 3))
    yield from wrapped(f"{launcher.signature(function)};", "")
    yield from ("", "#ifdef __cplusplus", "}", "#endif", "", "#endif")
