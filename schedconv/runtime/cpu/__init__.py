"""Runs programs on the CPU: the C compiler, the pool of threads, and the calls."""
