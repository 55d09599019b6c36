"""Runs programs on arrays. The only part that uses CuPy, which it imports on first need."""
