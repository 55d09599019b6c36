"""Puts fused Funcs and staged tensors into a kernel's loop nest."""
