"""Prints plain C for a CPU, with the vector types that GCC and Clang share."""

from .file import arguments, print_c

__all__ = ["arguments", "print_c"]
