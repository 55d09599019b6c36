"""Writes a kernel out as a .cu file and a C header, which need the CUDA runtime and nothing of ours."""
