"""Puts the files together."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from ...errors import ArgumentError
from ...files import read_text, write_whole
from ...ir.hardware import VECTOR_BYTES
from ...lang.algorithm.shapes import bound_sizes
from ..helpers import HELPERS
from ..lines import wrapped
from ..names import comment, identifier
from ..statements import heading
from ..variants import Variants
from .c_files import c_files
from .choices import choices_for
from .interface import MARK, bound_array
from .launcher import Launcher
from .support import INCLUDES, SUPPORT
from .weights import MAGIC, WeightsFile

# On the include path, a header of one of these names would hide the system's.
_SYSTEM_HEADERS = """alloca assert complex ctype cuda elf endian err errno error fcntl features fenv glob inttypes
limits link locale malloc math memory mma omp paths poll pthread regex sched search setjmp signal stdarg stdbool stddef
stdint stdio stdlib string strings time unistd values wait wchar wctype"""
_PURPOSES = {
    "usual": "For aligned arrays, rows of whole vectors, and indices of 32 bits.",
    "ragged": "For rows of any length.",
    "long_sums": "For aligned arrays and rows, with sums that 32 bits may not serve.",
    "general": "For any call.",
}


def export(
    variants: Variants, bound: Mapping[str, NDArray[Any]], folder: Path, name: str | None, weights_file: bool
) -> tuple[Path, ...]:
    if name is None:
        name = name_after(variants.pipeline.output.name)
    elif not (isinstance(name, str) and re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,99}", name)):
        raise ArgumentError(
            f"name= names C files and a function, so it takes ASCII letters, digits and _, not {name!r}"
        )
    texts, weights = (c_files if variants.arch.simd_bytes else _cuda_files)(variants, bound, name, weights_file)
    contents = {folder / file: text.encode() for file, text in texts.items()}
    if weights:
        contents[folder / f"{name}.weights"] = weights.contents()
    for path in contents:
        if os.path.isfile(path) and not _was_exported(path):
            raise ArgumentError(
                f"{path} was not exported by schedconv, and would be lost; choose another folder or name"
            )
    write_whole(contents)
    return tuple(contents)


def name_after(text: str) -> str:
    """A name for the files and the function."""
    name = identifier(text).rstrip("_")
    return name + "_kernel" * (name.lower() in _SYSTEM_HEADERS.split())


def _was_exported(path: Path) -> bool:
    if path.suffix != ".weights":
        return read_text(path, len(MARK)).startswith(MARK)
    try:
        with open(path, "rb") as file:
            return file.read(len(MAGIC)) == MAGIC
    except OSError as error:
        raise ArgumentError(f"cannot read {path}: {error.strerror or error}") from None


def _cuda_files(
    variants: Variants, bound: Mapping[str, NDArray[Any]], name: str, weights_file: bool
) -> tuple[dict[str, str], WeightsFile | None]:
    """The text of the .cu and of the .h, by file name. The `bound` arrays go into the first, or a file of their own."""
    pipeline = variants.pipeline
    shapes = {key: array.shape for key, array in bound.items()}
    known = bound_sizes(pipeline, shapes)
    choices = choices_for(variants, known, bound)
    first, source, function = choices[0].program, choices[0].source, f"{name}_launch"
    taken = [*_PURPOSES, *source.symbols.values(), *source.structs.values(), "stream", "turn", "blocks", "std"]
    read = {buffer.name for choice in choices for launch in choice.program.launches for buffer in launch.arrays}
    arrays = {key: array for key, array in bound.items() if key in read or key in source.symbols}
    by_value = {buffer.name for buffer in first.inputs if buffer.space == "parameter"}
    code = [repr(sorted(shapes.items())), *(text for choice in choices for text in choice.source.definitions)]
    launcher = Launcher(variants.arch)
    launcher.weights = weights = WeightsFile(name, arrays, code, by_value) if weights_file else None
    launcher.declare(pipeline, known, shapes, [*taken, *["device"] * bool(weights)])
    launcher.needed |= {"RETURN_IF_FAILED", "launch"}
    held = weights.places if weights else {key: launcher.names.declare((key, "held"), f"{key}_bound") for key in arrays}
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
    for key in () if weights else held:
        place = "const" if key in by_value else f"alignas({VECTOR_BYTES}) __device__"
        parts.append("\n".join(bound_array(held[key], bound[key], place)))
    parts += [text for key, text in SUPPORT.items() if key in launcher.needed]
    includes = sorted({"cstring", *(file for key in launcher.needed for file in INCLUDES.get(key, ()))})
    command = _command(name, first.target(variants.arch))
    top = [MARK, *heading(first), comment(f"Build with: {command}"), f'#include "{name}.h"', ""]
    top += [f"#include <{file}>" for file in ("cuda_runtime.h", *includes)]
    launch = "\n".join([*wrapped(f'extern "C" {launcher.signature(function)} {{', ""), *body, "}"])
    outside = [weights.struct(), launch, weights.loader()] if weights else [launch]
    text = "\n\n".join(filter(None, ["\n".join(top), "namespace {", *parts, "}  // namespace", *outside])) + "\n"
    about = "Returns cudaErrorInvalidValue, having done nothing, {refusals}."
    about += " Returns cudaErrorInvalidDevice if the weights were loaded on another device." * bool(weights)
    about += " Any other error is CUDA's own."
    if source.symbols:
        about += (
            " Calls share __constant__ memory and take turns with it, except in a CUDA graph: launch one while no "
            "other call is running."
        )
    how = " on `stream`, on the current device, and does not wait for it"
    header = launcher.header(name, launcher.signature(function), ["cuda_runtime_api"], how, "in device memory", about)
    return {f"{name}.cu": text, f"{name}.h": header}, weights


def _command(name: str, target: str) -> str:
    """The command that builds the file.

    `-arch=sm_90a` would also build PTX for later cards, which cannot hold a `wgmma`.
    """
    flag = f"-gencode=arch={target.replace('sm', 'compute')},code={target}" if target[-1] == "a" else f"-arch={target}"
    return f"nvcc -std=c++17 {flag} -c {name}.cu"
