"""Prints plain C for a CPU, with the vector types that GCC and Clang share."""

from .file import FLAGS, arguments, print_c

__all__ = ["FLAGS", "arguments", "print_c"]
