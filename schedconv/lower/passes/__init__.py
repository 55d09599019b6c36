"""Rewrites an assembled kernel, a step at a time, into what the printer and the simulator take."""
