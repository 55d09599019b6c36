"""Finds the GPU."""

import functools


@functools.cache
def why_no_gpu() -> str | None:
    """None if there is one to use."""
    try:
        import cupy
    except ImportError:
        return 'CuPy is not installed; add it with pip install "schedconv[cuda13]", or [cuda12] for an older driver'
    try:
        return None if cupy.cuda.runtime.getDeviceCount() else "CUDA finds no GPU"
    except RuntimeError as error:
        return f"CUDA finds no usable GPU ({error})"


def card_arch() -> str:
    """Of the current device."""
    import cupy

    return f"sm_{cupy.cuda.Device().compute_capability}"
