"""CUDA C to machine code, and what NVIDIA's tools say of that. It needs no GPU."""

import importlib.util
import os
import re
import shutil
import subprocess
import tempfile
import threading
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from ...analysis.report import Usage
from ...cache import cached
from ...codegen.statements import Source
from ...errors import Error
from ...ir.hardware import ARCHS
from ..building import build_all
from .driver import how_to_add_cuda

_MOST_CORES = 16
_OLDEST = (12, 8)  # for bulk copies to a block's own shared memory
_LOADING = threading.Lock()
_USAGE = re.compile(r"Function properties for (\w+)\s.*?(\d+) bytes spill stores.*\s.*Used (\d+) registers")
_SPILLS = re.compile(r"\b[1-9]\d* bytes spill stores")
_SPILL = re.compile(r"\bSTL\S* \[R1[]+]")
_OVERWRITE = re.compile(r"\*/ +(?:@\S+ )?\S+ R1, (?![^;]*c\[0x0\]|(?:PT, PT, )?R1, -?0x\w+(?:, RZ)? ;)")


def _load() -> Any:
    """NVRTC, loaded under a lock: a thread that came between it and its builtins could not compile."""
    from cupy.cuda import nvrtc

    with _LOADING:
        nvrtc.getVersion()
    return nvrtc


def _why_no_nvrtc() -> str | None:
    try:
        version = _load().getVersion()
    except (ImportError, RuntimeError, OSError):
        return f"NVRTC is not installed; {how_to_add_cuda()}"
    if version < _OLDEST:
        return f"NVRTC is {_dotted(version)}, and must be {_dotted(_OLDEST)} or later; {how_to_add_cuda()}"
    return None


def why_no_compiler(arch: str) -> str | None:
    """Why there is no compiler that makes machine code for the architecture; None if there is one."""
    if reason := _why_no_nvrtc():
        return reason
    nvrtc = _load()
    known = _number(arch) in nvrtc.getSupportedArchs()
    return None if known else f"NVRTC {_dotted(nvrtc.getVersion())} does not know {arch}"


def _dotted(version: tuple[int, int]) -> str:
    return ".".join(map(str, version))


def _number(arch: str) -> int:
    return int(arch.removeprefix("sm_").removesuffix("a"))


def _target_for(arch: str) -> str:
    """What to build for: the card, or if NVRTC does not know it, PTX for the last one before it."""
    if reason := _why_no_nvrtc():
        raise Error(f"a kernel cannot be built for the GPU: {reason}")
    number, known = _number(arch), _load().getSupportedArchs()
    # Only ours, since CUDA 12's sm_101 has another name in CUDA 13.
    older = (each.number for each in ARCHS.values() if each.number < number and each.number in known)
    return arch if number in known else f"compute_{max(older)}"


def compile_cubin(source: str, arch: str) -> bytes:
    """The machine code of a text, or its PTX for such as "compute_120"."""
    return _compile(source, arch, log=False)


def compile_kernels(source: Source, arch: str, wanted: Sequence[int]) -> dict[tuple[int, ...], bytes]:
    """Code for the kernels of these numbers at least. The last holds the `__constant__` symbols."""
    files = _files(source, wanted)
    codes = build_all(files, partial(compile_cubin, arch=_target_for(arch)), _MOST_CORES)
    return {tuple(numbers): codes[text] for text, numbers in files.items()}


def builds_apart(source: Source) -> bool:
    return bool(source.nameless)


def _files(source: Source, wanted: Iterable[int]) -> dict[str, list[int]]:
    """The texts to build, each with the launches that it serves."""
    files: dict[str, list[int]] = defaultdict(list)
    for number in filter(source.nameless.__contains__, wanted):
        files[source.nameless[number]].append(number)
    rest = [number for number in range(len(source.kernels)) if number not in source.nameless]
    if rest or source.symbols:
        parts = *source.helpers.values(), *source.declarations, *(source.definitions[number] for number in rest)
        files["\n".join(parts) + "\n" if source.nameless else source.text] = rest
    return files


def usage_of_kernels(source: Source, arch: str) -> dict[str, Usage]:
    """Each kernel's registers, or nothing with no compiler. `compile_kernels` then finds the code in the cache."""
    if why_no_compiler(arch):
        return {}
    files, found = _files(source, range(len(source.kernels))), dict[str, Usage]()
    for text, log in build_all(files, partial(_compile, arch=arch, log=True), _MOST_CORES).items():
        counts = {name: Usage(int(used), int(spilled)) for name, spilled, used in _USAGE.findall(log.decode())}
        found |= {source.kernels[n]: counts[source.function(n)] for n in files[text] if source.function(n) in counts}
    return found


def _compile(source: str, arch: str, log: bool) -> bytes:
    """The code, or its `log`. `cupy.RawModule` would pick the architecture itself, and flush subnormals to zero."""
    nvrtc = _load()
    # NVRTC's own cache, where it has one, would skip ptxas and so its log.
    options = [f"-arch={arch}", "-std=c++17", "--ptxas-options=-v", *["--no-cache"] * (nvrtc.getVersion() >= (12, 9))]

    def key(of_log: bool) -> str:
        return repr((source, options, nvrtc.getVersion(), of_log))

    def build() -> bytes:
        code, said = _build(source, arch, options)
        if _SPILLS.search(said) and (tool := find_tool("nvdisasm")) and loses_its_stack(_listing(tool, code, arch)):
            code, said = _build(source, arch, [*options, "--ptxas-options=-O0"])
        cached(key(not log), lambda: code if log else said.encode())
        return said.encode() if log else code

    return cached(key(log), build)


def _build(source: str, arch: str, options: list[str]) -> tuple[bytes, str]:
    """The code, and the compiler's log."""
    nvrtc = _load()
    program = nvrtc.createProgram(source, "kernel.cu", [], [])
    try:
        nvrtc.compileProgram(program, options)
        made = nvrtc.getPTX if arch.startswith("compute") else nvrtc.getCUBIN
        return bytes(made(program)) + b"\0", str(nvrtc.getProgramLog(program))  # CuPy's binding drops the last byte
    except nvrtc.NVRTCError as error:
        said = nvrtc.getProgramLog(program)
        raise RuntimeError(f"NVRTC {nvrtc.getVersion()} could not build the code for {arch}:\n{said}") from error
    finally:
        nvrtc.destroyProgram(program)


def loses_its_stack(sass: str) -> bool:
    """Whether a kernel keeps a value in R1, the stack pointer, and still spills through it.

    ptxas 13.0 and 13.5 do so where thousands of values are live, unless they are told not to optimise.
    """
    return any(_SPILL.search(kernel) and _OVERWRITE.search(kernel) for kernel in sass.split("\n.text."))


def disassemble(source: str, arch: str) -> str:
    if reason := why_no_compiler(arch):
        raise Error(f"there is no SASS to show: {reason}")
    if (tool := find_tool("nvdisasm")) is None:
        raise Error(f"there is no SASS to show: nvdisasm is not installed; {how_to_add_cuda()}")
    return _listing(tool, compile_cubin(source, arch), arch)


def _listing(tool: str, code: bytes, arch: str) -> str:
    with tempfile.TemporaryDirectory() as folder:
        (cubin := Path(folder, "kernel.cubin")).write_bytes(code)
        done = subprocess.run([tool, "--print-code", cubin], capture_output=True, text=True, check=False)
    if done.returncode:
        raise Error(f"nvdisasm could not read the code for {arch}: {done.stderr.strip()}")
    return done.stdout


def find_tool(name: str) -> str | None:
    """A tool's path: in NVIDIA's wheel, which is never older than the extra's NVRTC, or else in a toolkit."""
    wheels = importlib.util.find_spec("nvidia")
    roots = (wheels and wheels.submodule_search_locations) or ()
    folders = [str(folder) for root in roots for folder in sorted(Path(root).glob("*/bin"))]
    folders += [os.environ.get("PATH", ""), os.path.join(os.environ.get("CUDA_PATH", "/usr/local/cuda"), "bin")]
    return shutil.which(name, path=os.pathsep.join(folders))
