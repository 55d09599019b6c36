"""Prints a program as CUDA C."""
