"""Finds a C compiler, asks it what the processor can do, and builds and loads libraries with it."""

import ctypes
import functools
import importlib.util
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ...cache import cached
from ...codegen.c import FLAGS
from ...errors import Error
from ...ir.hardware import ISAS, Isa

_X86 = platform.machine().lower() in ("x86_64", "amd64")
_NATIVE = ("-march=native", "-mprefer-vector-width=512") if _X86 else ("-mcpu=native",)
# The loops are vectorized and unrolled already, as the schedule asks.
_OF_GCC = ("-fno-tree-loop-vectorize", "-ftree-slp-vectorize", "-fno-tree-loop-distribute-patterns")
_OF_CLANG = ("-fno-vectorize", "-fno-unroll-loops")
_FEATURES = {"__AVX512F__": "avx512", "__AVX2__": "avx2", "__ARM_NEON": "neon"}


@dataclass(frozen=True)
class Compiler:
    command: tuple[str, ...]
    macros: str  # that it defines for this processor. They hold its version, and every feature that it may use.

    @property
    def isa(self) -> Isa:
        return ISAS[next((name for macro, name in _FEATURES.items() if f"{macro} " in self.macros), "sse")]

    @property
    def flags(self) -> tuple[str, ...]:
        return *FLAGS, *(_OF_CLANG if "__clang__ " in self.macros else _OF_GCC)

    def build(self, text: str, machine: Sequence[str] = _NATIVE) -> bytes:
        """The shared library of this text, from the disk cache if it is there."""
        # Zig would first build a C library of its own. Python's has all that the code calls.
        bare = sys.platform == "linux" and self.command[0] == _zig()
        command = [*self.command, *self.flags, *machine, "-w", "-g0", "-shared", "-fPIC"]
        libraries = ["-nostdlib"] if bare else ["-lm"]

        def run() -> bytes:
            with tempfile.TemporaryDirectory() as folder:
                source, library = Path(folder, "kernels.c"), Path(folder, _LIBRARY)
                source.write_text(text, "ascii")
                done = subprocess.run([*command, source, "-o", library, *libraries], capture_output=True, check=False)
                if done.returncode:
                    said = done.stderr.decode(errors="replace")
                    raise Error(
                        f"{self.command[0]} could not build the generated C; CC can name another compiler\n{said}"
                    )
                return library.read_bytes()

        return cached(repr((command, libraries, self.macros, text)), run)


_LIBRARY = "kernels.dll" if os.name == "nt" else "kernels.so"


def _zig() -> str | None:
    """The compiler in the wheel that the extra `cpu` brings."""
    found = importlib.util.find_spec("ziglang")
    return shutil.which("zig", path=os.path.dirname(found.origin)) if found and found.origin else None


def _candidates() -> Iterator[tuple[str, ...]]:
    if asked := shlex.split(os.environ.get("CC", ""), posix=os.name != "nt"):
        yield tuple(asked)
    yield from ((path,) for path in map(shutil.which, ("cc", "gcc", "clang")) if path)
    if zig := _zig():
        yield zig, "cc"


@functools.cache
def find_compiler() -> Compiler | None:
    """The first compiler that works and has GCC's vector types."""
    for command in _candidates():
        try:
            asked = [*command, *_NATIVE, "-dM", "-E", "-x", "c", "-"]
            done = subprocess.run(asked, input="", capture_output=True, text=True, errors="replace", check=False)
        except OSError:
            continue
        if done.returncode == 0 and ("__GNUC__ " in done.stdout or "__clang__ " in done.stdout):
            return Compiler(command, "".join(sorted(done.stdout.splitlines(keepends=True))))
    return None


def why_no_compiler() -> str | None:
    return None if find_compiler() else 'there is no C compiler; install GCC or Clang, or pip install ".[cpu]"'


def compiler() -> Compiler:
    if (found := find_compiler()) is None:
        raise Error(why_no_compiler())
    return found


def load(code: bytes) -> ctypes.CDLL:
    """The library, which is unloaded once nothing refers to it."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:  # Windows keeps a file that is loaded
        (path := Path(folder, _LIBRARY)).write_bytes(code)
        try:
            library = ctypes.CDLL(str(path))
        except OSError as error:
            raise Error(
                f"built code does not load ({error}); set TMPDIR to a folder that programs may run from"
            ) from None
    if os.name != "nt":
        weakref.finalize(library, ctypes.CDLL(None).dlclose, ctypes.c_void_p(library._handle)).atexit = False
    return library
