"""CUDA C to machine code. It needs no GPU."""

from .cache import cached


def compile_cubin(source: str, arch: str) -> bytes:
    """Goes to NVRTC directly: `cupy.RawModule` picks the architecture itself, and flushes subnormals to zero."""
    from cupy.cuda import nvrtc

    options = [f"-arch={arch}", "-std=c++17"]

    def build() -> bytes:
        program = nvrtc.createProgram(source, "kernel.cu", [], [])
        try:
            nvrtc.compileProgram(program, options)
            return bytes(nvrtc.getCUBIN(program)) + b"\0"  # CuPy's binding drops the last byte
        except nvrtc.NVRTCError as error:
            log = nvrtc.getProgramLog(program)
            raise RuntimeError(f"NVRTC {nvrtc.getVersion()} could not build the code for {arch}:\n{log}") from error
        finally:
            nvrtc.destroyProgram(program)

    return cached(repr((source, options, nvrtc.getVersion())), build)
